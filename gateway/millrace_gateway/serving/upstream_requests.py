"""What is sent to a provider for a call: the request as it came, or else its translation."""

import contextlib
import re

import structlog

from millrace_gateway.serving.call import ServedCall
from millrace_services.http.hosted_models import HostedModel, Json
from millrace_services.http.upstream_dialects.chat_completions import MISSHAPEN, UpstreamChat
from millrace_services.http.upstream_dialects.messages import UpstreamMessages
from millrace_services.http.upstream_dialects.responses import input_items
from millrace_services.sampling.endpoint_sampler import signed_for_gemini

log = structlog.get_logger()

HOPS_HEADER = "Millrace-Hops"
CALLERS_HEADERS = ("anthropic-version", "anthropic-beta")  # these say how the body is to be read


class UpstreamRequests:
    """Learns what each provider refuses of the things that we, and not the caller, put into a request."""

    def __init__(self) -> None:
        self._refuse_reasoning: set[str] = set()
        self._refuse_max_tokens: set[str] = set()
        self._refuse_store: set[str] = set()

    def body(self, call: ServedCall, hosted: HostedModel) -> Json:
        name = call.target.version
        body = hosted.request(_as_it_came(call) if is_spoken(call, hosted) else _translated(call, hosted))
        if hosted.dialect is not UpstreamChat:
            return body
        if not body.get("store"):  # OpenAI refuses metadata on a call that it is not to store
            body.pop("metadata", None)
        if name in self._refuse_store:
            body = _without_opt_out(body)
        if name in self._refuse_max_tokens and not is_spoken(call, hosted):
            body = _renamed(body, "max_tokens", "max_completion_tokens")
        return _without_reasoning(body) if name in self._refuse_reasoning else body

    def mended(self, call: ServedCall, hosted: HostedModel, body: Json, refusal: bytes) -> Json:
        """The body to try next, which is the same one if there is nothing to mend."""
        if hosted.dialect is UpstreamMessages:
            # A turn that a version of ours wrote has no thinking that Anthropic signed.
            is_unsigned = b"must start with a thinking block" in refusal and "thinking" not in hosted.body
            return {key: value for key, value in body.items() if not (is_unsigned and key == "thinking")}
        if hosted.dialect is not UpstreamChat:
            has_forgotten = b"previous" in refusal.lower() or b"not found" in refusal.lower()
            if has_forgotten and body.get("previous_response_id") and call.dialect.earlier:
                return _with_earlier_turns(call, body)
            return body
        # We put this field into replies, callers send those back, and some providers do not know it.
        if b"reasoning_content" in refusal:
            body = _without_reasoning(body)
        # It keeps a call out of our capture, and a provider that does not know it has no such store.
        if re.search(rb"\bstore\b", refusal):
            body = _without_opt_out(body)
        # A version of ours made the call, or the dialect has no such field.
        if b"thought_signature" in refusal:
            with contextlib.suppress(*MISSHAPEN):
                body = body | {"messages": list(map(signed_for_gemini, body["messages"]))}
        # OpenAI's reasoning models know only the second name, and many servers ignore it without a word.
        if b"max_completion_tokens" in refusal and not is_spoken(call, hosted):
            body = _renamed(body, "max_tokens", "max_completion_tokens")
        return body

    def learn(self, name: str, refused: Json, taken: Json) -> None:
        if _without_reasoning(refused) != refused and _without_reasoning(taken) == taken:
            self._refuse_reasoning.add(name)
            log.warning("an upstream refuses reasoning_content, which is left out", version=name)
        if refused.get("max_tokens") != taken.get("max_tokens"):
            self._refuse_max_tokens.add(name)
        if "store" in refused and "store" not in taken:
            self._refuse_store.add(name)


def is_spoken(call: ServedCall, hosted: HostedModel) -> bool:
    return call.dialect.path == f"/v1/{hosted.dialect.path}"


def hops_of(call: ServedCall) -> int:
    """How many gateways have passed this request on."""
    stated = call.incoming.headers.get(HOPS_HEADER, "")
    return int(stated[:3]) if stated.isdecimal() else 0


def headers_for(call: ServedCall, hosted: HostedModel) -> dict[str, str]:
    given, headers = call.incoming.headers, hosted.all_headers
    if is_spoken(call, hosted) and "anthropic-version" in headers:
        fixed = {name.lower() for name in hosted.headers}
        headers |= {name: given[name] for name in CALLERS_HEADERS if name in given and name not in fixed}
    return headers | {"content-type": "application/json", HOPS_HEADER: str(hops_of(call) + 1)}


def _as_it_came(call: ServedCall) -> Json:
    """A conversation that this gateway does not know may have begun at the provider."""
    body, continued = call.dialect.forwarded, call.incoming.continued
    if continued and continued.last.upstream == call.target.version:
        return body | {"previous_response_id": continued.last.upstream_id}
    return _with_earlier_turns(call, body) if call.dialect.earlier else body


def _with_earlier_turns(call: ServedCall, body: Json) -> Json:
    said = body.get("input") or []
    items = said if isinstance(said, list) else [{"role": "user", "content": said}]
    rest = {key: value for key, value in body.items() if key != "previous_response_id"}
    return rest | {"input": input_items(call.dialect.earlier or []) + items}


def _translated(call: ServedCall, hosted: HostedModel) -> Json:
    envelope = call.envelope
    chat = call.dialect.chat | {"user": envelope.user, "safety_identifier": envelope.safety_identifier}
    if envelope.stream:
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
    return hosted.dialect.request(_renamed(chat, "max_completion_tokens", "max_tokens"))


def _renamed(body: Json, old: str, new: str) -> Json:
    if body.get(old) is None:
        return body
    return {key: value for key, value in body.items() if key != old} | {new: body[old]}


def _without_opt_out(body: Json) -> Json:
    return {key: value for key, value in body.items() if not (key == "store" and value is False)}


def _without_reasoning(body: Json) -> Json:
    """A malformed field stays, or one caller's mistake would pass for a provider that refuses them all."""

    def bare(message: object) -> object:
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message
        if not isinstance(message.get("reasoning_content"), str | None):
            return message
        return {key: each for key, each in message.items() if key != "reasoning_content"}

    messages = body.get("messages")
    return body | {"messages": list(map(bare, messages))} if isinstance(messages, list) else body
