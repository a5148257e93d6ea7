"""Messages to token ids and back, with a model's own template and without torch."""

import asyncio
import json
import re
import secrets
import threading
from collections.abc import Callable
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from millrace_schemas.errors import BadInput, Unavailable
from millrace_schemas.messages import Message
from millrace_services.model_files import read_model_file

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "Assistant:"
)


class ChatFormat:
    """A model's tokenizer and chat template. Control tokens inside messages stay ordinary text."""

    def __init__(self, model: str) -> None:
        definition = read_model_file(model, "tokenizer.json")
        if definition is None:
            raise BadInput(
                f'found no tokenizer.json for "{model}", as a folder or on the Hugging Face Hub; check the '
                "spelling, and set HF_TOKEN if the model is private or gated"
            )
        self._definition = definition
        self._tokenizer = _tokenizer(definition)
        config = json.loads(read_model_file(model, "tokenizer_config.json") or "{}")
        source = _template_source(model, config)
        self._template = _environment().from_string(_without_generation_tags(source))
        self._shows_tool_calls = "tool_calls" in source
        self._named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        added = self._tokenizer.get_added_tokens_decoder()
        self._control = {number: token.content for number, token in added.items() if token.special}
        longest_first = sorted(self._control.values(), key=len, reverse=True)
        self._control_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """The conversation, up to where the assistant's next reply starts."""
        nonce = secrets.token_hex(8)
        hidden: list[str] = []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{nonce}x{len(hidden) - 1}x"

        prepared = [self._with_tool_calls(message) for message in messages]
        text = self._render(_map_text(prepared, lambda text: self._control_text.sub(hide, text)))
        if not hidden:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

        def literal(piece: str) -> list[int]:
            return self.text_ids(re.sub(rf"{nonce}x(\d+)x", lambda match: hidden[int(match[1])], piece))

        ids, start = [], 0
        for match in self._control_text.finditer(text):
            ids += [*literal(text[start : match.start()]), self._tokenizer.token_to_id(match[0])]
            start = match.end()
        return ids + literal(text[start:])

    def text_ids(self, text: str) -> list[int]:
        """Plain text, in which nothing is a control token."""
        return list(self._literal_tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: list[int], control_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not control_tokens))

    @cached_property
    def _literal_tokenizer(self) -> Any:
        tokenizer = _tokenizer(self._definition)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _render(self, messages: list[Message]) -> str:
        def render(messages: list[Message]) -> str:
            return self._template.render(messages=messages, add_generation_prompt=True, **self._named_tokens)

        try:
            try:
                return render(messages)
            except jinja2.TemplateError:
                # Some templates, such as Gemma 2's, have no system role.
                if len(messages) < 2 or messages[0]["role"] != "system":
                    raise
                system, first, *rest = messages
                return render([{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest])
        except (jinja2.TemplateError, TypeError) as error:
            raise BadInput(f"the model's chat template refuses these messages: {error}") from error

    def _with_tool_calls(self, message: Message) -> Message:
        """Arguments as an object, as templates expect; calls as text where the template would drop them."""
        message = {**message, "content": message.get("content") or ""}
        calls = []
        for call in message.pop("tool_calls", None) or []:
            function = call.get("function") or {}
            arguments = _as_object(function.get("arguments"))
            calls.append({**call, "function": {"name": function.get("name") or "", "arguments": arguments}})
        if calls and self._shows_tool_calls:
            message["tool_calls"] = calls
        elif calls:
            message["content"] += "".join(f"<tool_call>{_to_json(c['function'])}</tool_call>" for c in calls)
        return message


_cached_format = cache(ChatFormat)
_loading = threading.Lock()


async def chat_format(model: str) -> ChatFormat:
    """The model's format, loaded once for the process."""

    def load() -> ChatFormat:
        with _loading:
            return _cached_format(model)

    return await asyncio.to_thread(load)


def _tokenizer(definition: str) -> Any:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _template_source(model: str, config: dict[str, Any]) -> str:
    template = config.get("chat_template")
    try:
        template = read_model_file(model, "chat_template.jinja") or template
    except Unavailable:
        if not template:  # with one, a cached model still works offline
            raise
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    return template or PLAIN_TEMPLATE


def _without_generation_tags(source: str) -> str:
    """Those tags only mark the assistant's text, and our masks come from the sampled ids."""
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)


def _environment() -> jinja2.Environment:
    def refuse(reason: str) -> NoReturn:
        raise jinja2.TemplateError(reason)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _as_object(arguments: object) -> dict[str, Any]:
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    if isinstance(parsed, dict):
        return parsed
    return {"malformed_arguments": arguments} if arguments else {}


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    return value
