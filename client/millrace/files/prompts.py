"""A row's chat messages: its own, or the job's templates filled in."""

import contextlib
import json
import re
from functools import lru_cache
from typing import Any

from millrace.files.columns import find_column
from millrace.files.rows import Row
from millrace_schemas.errors import BadInput
from millrace_schemas.job_spec import DataSpec
from millrace_schemas.messages import Message

PLACEHOLDER = re.compile(r'\{\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}\}')
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")


def build_prompt(row: Row, data: DataSpec) -> tuple[list[Message], dict[str, Any]]:
    """The messages to send, and the fields that rewards get."""
    fields = dict(row.fields)
    if data.prompt is not None:
        _refuse_empty_columns(data.prompt, row)
        messages = [{"role": "user", "content": _fill(data.prompt, row)}]
    else:
        messages = _own_messages(row)
        if column := find_column("messages", fields):
            del fields[column]  # a reward's `messages` is the conversation, with the reply
        if messages and messages[-1]["role"] == "assistant":
            answer = messages.pop()
            if find_column("reference", fields) is None:
                fields["reference"] = answer if answer.get("tool_calls") else answer["content"]
    if not any(message["role"] == "user" and (message["content"] or "").strip() for message in messages):
        raise BadInput(f"{row.origin}: the prompt is empty; give it a user message, or remove the row")
    if messages[-1]["role"] == "assistant":
        raise BadInput(f"{row.origin}: the last two messages are both the assistant's; join them")
    has_system = any(message["role"] == "system" for message in messages)
    if data.system and not has_system and (system := _fill(data.system, row)).strip():
        messages.insert(0, {"role": "system", "content": system})
    return messages, fields


def _fill(template: str, row: Row) -> str:
    # One pass, so that braces in the row's own text are never taken for a placeholder.
    pieces = list(_pieces(template))
    pieces[1::2] = [_cell(name, row) for name in pieces[1::2]]
    return "".join(pieces)


@lru_cache(maxsize=16)
def _pieces(template: str) -> tuple[str, ...]:
    """Plain text and column names, by turns."""
    return tuple(
        each.strip() if place % 2 else each for place, each in enumerate(PLACEHOLDER.split(template))
    )


def _cell(name: str, row: Row) -> str:
    column = find_column(name, row.fields)
    if column is None:
        raise BadInput(f'{row.origin}: no column "{name}" (found: {_found(row)})')
    value = row.fields[column]
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _found(row: Row) -> str:
    return ", ".join(row.fields) or "none"


def _refuse_empty_columns(template: str, row: Row) -> None:
    names = _pieces(template)[1::2]
    if names and not any(_cell(name, row).strip() for name in names):
        raise BadInput(
            f'{row.origin}: the prompt is empty, as "{names[0]}" has no text; fill it in, or remove the row'
        )


def _own_messages(row: Row) -> list[Message]:
    columns = [column for name in ("messages", "prompt") if (column := find_column(name, row.fields))]
    if not columns:
        example = next(iter(row.fields), "text")
        raise BadInput(
            f'{row.origin}: no column "messages" or "prompt" (found: {_found(row)}); '
            f'say what to ask under [data], such as prompt = "{{{{{example}}}}}"'
        )
    column = next((each for each in columns if row.fields[each]), None)
    if column is None:
        return []
    value = _as_list(row.fields[column])
    if isinstance(value, list):
        return [_message(each, f"{row.origin}: message {place}") for place, each in enumerate(value, 1)]
    if isinstance(value, dict) or column == find_column("messages", row.fields):
        raise BadInput(
            f'{row.origin}: "{column}" must be a list such as [{{"role": "user", "content": "..."}}]'
        )
    return [{"role": "user", "content": _cell(column, row)}]


def _as_list(value: Any) -> Any:
    """A table can hold messages only as JSON in a cell."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if parsed and all(isinstance(each, dict) and "role" in each for each in parsed):
                return parsed
    return value


def _message(value: Any, where: str) -> Message:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise BadInput(f'{where} has no role; write it as {{"role": "user", "content": "..."}}')
    role = _ROLES.get(value["role"].strip().lower())
    if role is None:
        raise BadInput(f'{where} has the role "{value["role"]}"; use system, user, assistant or tool')
    calls = value.get("tool_calls")
    if calls and not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise BadInput(f'{where}: tool_calls must be a list such as [{{"function": {{"name": "..."}}}}]')
    content = value.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, where) for part in content)
    if not isinstance(content, str) and not (content is None and calls):
        raise BadInput(f'{where} needs "content": text, or a list of text parts')
    # Parquet gives every message every key, with nulls.
    return {key: item for key, item in value.items() if item is not None} | {"role": role, "content": content}


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _text_of(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS:
        raise BadInput(f'{where} has a part of type "{kind}"; only text can be trained on, so remove it')
    if not isinstance(text := part.get("text"), str):
        raise BadInput(f'{where} has a text part with no "text"; add it, or remove the part')
    return text
