"""OpenAI's chat completions, for any version."""

import asyncio
import secrets
import time
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from millrace_gateway.registry import Registry
from millrace_schemas.chat_api import ChatRequest
from millrace_schemas.completions import Logprobs, Sampling, StructuredOutputs, token_id
from millrace_schemas.errors import BadInput
from millrace_services.chat import ChatFormat, chat_format
from millrace_services.http_server import unless_disconnected
from millrace_services.inference_client import InferenceClient
from millrace_services.stage import Stage

WHOLE_CONTEXT = 2**31
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity


def chat_routes(stage: Stage, inference: InferenceClient) -> APIRouter:
    router = APIRouter(prefix="/v1")
    registry = Registry(stage)

    @router.post("/chat/completions")
    async def chat_completions(asked: ChatRequest, request: Request) -> dict[str, Any]:
        """`model` is `name`, `name@12` or `name@latest`; the reply names the exact version."""
        sampling = _sampling(asked)
        version = await registry.resolve(asked.model)
        chat = await chat_format(version.policy.base_model)
        prompt_ids = await asyncio.to_thread(chat.prompt_ids, [message.plain() for message in asked.messages])
        id = f"chatcmpl-{secrets.token_hex(12)}"
        completion = await unless_disconnected(
            request, inference.complete(version.policy, prompt_ids, sampling, id)
        )
        choices = [
            {
                "index": choice.index,
                "message": {"role": "assistant", "content": choice.text},
                "finish_reason": "stop" if choice.finish_reason == "stop" else "length",
                "logprobs": choice.logprobs and _logprobs(chat, choice.logprobs),
            }
            for choice in completion.choices
        ]
        return {
            "id": id,
            "object": "chat.completion",
            "created": int(time.time()),
            "model": version.name,
            "choices": choices,
            "usage": msgspec.to_builtins(completion.usage),
        }

    return router


def _sampling(asked: ChatRequest) -> Sampling:
    if asked.top_logprobs and not asked.logprobs:
        raise BadInput("top_logprobs needs logprobs to be true")
    try:
        asked.model_dump_json()
    except ValueError as error:
        raise BadInput("the request holds text that is not valid Unicode") from error
    sampling = Sampling(
        max_tokens=asked.max_completion_tokens or asked.max_tokens or WHOLE_CONTEXT,
        n=asked.n or 1,
        temperature=1.0 if asked.temperature is None else asked.temperature,
        top_p=asked.top_p or 1.0,
        seed=asked.seed,
        stop=asked.stop,
        logprobs=(asked.top_logprobs or 0) if asked.logprobs else None,
    )
    if (form := asked.response_format) and form.type == "json_object":
        sampling.structured_outputs = StructuredOutputs({"type": "object"})
    elif form and form.type == "json_schema":
        if form.json_schema is None:
            raise BadInput("response_format of type json_schema needs json_schema")
        sampling.structured_outputs = StructuredOutputs(form.json_schema.definition)
    return sampling


def _logprobs(chat: ChatFormat, logprobs: Logprobs) -> dict[str, Any]:
    def entry(name: str, logprob: float | None) -> dict[str, Any]:
        text = chat.decode([token_id(name)], control_tokens=True)
        whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {
            "token": text,
            "logprob": IMPOSSIBLE if logprob is None else logprob,
            "bytes": list(text.encode()) if whole else None,
        }

    tops = logprobs.top_logprobs or [None] * len(logprobs.tokens)
    content = [
        entry(name, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
        for name, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, tops, strict=True)
    ]
    return {"content": content}
