"""Replies and errors in the shapes of OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator
from typing import Any

from millrace_schemas.chat_api import ChatRequest
from millrace_schemas.replies import Reply


def completion_body(id: str, model: str, replies: list[Reply]) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": reply.message,
            "finish_reason": _finish_reason(reply),
            "logprobs": None if reply.logprobs is None else {"content": reply.logprobs},
        }
        for index, reply in enumerate(replies)
    ]
    read, written = replies[0].prompt_tokens, sum(reply.completion_tokens for reply in replies)
    return {
        "id": id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def completion_stream(asked: ChatRequest, body: dict[str, Any]) -> bytes:
    """A finished completion as server-sent events, each reply in one piece."""
    chunks = [{"choices": [choice]} for each in body["choices"] for choice in _deltas(each)]
    if asked.stream_options and asked.stream_options.include_usage:
        chunks.append({"choices": [], "usage": body["usage"]})
    head = {key: body[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    events = [*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events).encode()


def error_body(status: int, message: str, code: str | None, param: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    message = message.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _finish_reason(reply: Reply) -> str:
    if reply.finish != "stop":
        return "length"
    return "tool_calls" if reply.message.get("tool_calls") else "stop"


def _deltas(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield {"index": choice["index"], "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
