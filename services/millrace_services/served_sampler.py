"""A policy on our own inference, asked in messages and answering in exact tokens."""

import asyncio
import math
from typing import Any

from millrace_schemas.completions import CompletionChoice, Logprobs, Sampling, StructuredOutputs, token_id
from millrace_schemas.messages import Message, Policy, Turn
from millrace_schemas.replies import ContextFull, Prompt, Reply
from millrace_services.chat import ChatFormat, chat_format
from millrace_services.inference_client import InferenceClient

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity


class ServedSampler:
    def __init__(self, inference: InferenceClient, policy: Policy) -> None:
        self._inference, self._policy = inference, policy

    async def reply(self, prompt: Prompt) -> list[Reply]:
        chat = await chat_format(self._policy.base_model)
        if prompt.given is not None:
            return [await self._encode(chat, prompt, prompt.given)]
        opening = chat.call_opening() if prompt.must_call else []
        prompt_ids = await asyncio.to_thread(chat.prompt_ids, prompt.messages, prompt.tools) + opening
        sampling = _sampling(chat, prompt)
        completion = await self._inference.complete(self._policy, prompt_ids, sampling, prompt.affinity)
        return [reply_of(chat, prompt, prompt_ids, opening, choice) for choice in completion.choices]

    async def _encode(self, chat: ChatFormat, prompt: Prompt, given: Message) -> Reply:
        turn = await asyncio.to_thread(chat.demonstration, prompt.messages, prompt.tools, given)
        tokens = len(turn.prompt_ids) + len(turn.sampled_ids)
        if tokens > (context := await self._inference.context_tokens(self._policy)):
            raise ContextFull(f"the demonstration has {tokens} tokens, and the context holds {context}")
        return Reply(message=given, turn=turn)


def reply_of(
    chat: ChatFormat, prompt: Prompt, prompt_ids: list[int], opening: list[int], choice: CompletionChoice
) -> Reply:
    sampled_ids = choice.token_ids or []
    message: Message = {"role": "assistant", "content": choice.text}
    if prompt.tools:
        message = chat.read_reply(opening + sampled_ids, prompt.tools, prompt.stop, salt=str(len(prompt_ids)))
        if prompt.one_call:
            del message.get("tool_calls", [])[1:]
    reply = Reply(message=message, prompt_tokens=len(prompt_ids), completion_tokens=len(sampled_ids))
    reported = choice.logprobs.token_logprobs if choice.logprobs else []
    logprobs = [each for each in reported if each is not None and math.isfinite(each)]
    if choice.finish_reason == "abort" or not sampled_ids:
        reply.error = "the engine gave up on this attempt"
    elif len(logprobs) != len(sampled_ids):
        reply.error = "the engine gave a log-probability that is missing or not finite"
    else:
        reply.turn = Turn(prompt_ids, sampled_ids, logprobs)
    if choice.finish_reason != "stop":
        reply.finish = "truncated" if len(sampled_ids) < prompt.max_tokens else "length"
    if choice.logprobs and prompt.top_logprobs is not None:
        reply.logprobs = _shown(chat, choice.logprobs)
    return reply


def _sampling(chat: ChatFormat, prompt: Prompt) -> Sampling:
    schema = prompt.schema
    if prompt.must_call:
        schema = chat.call_schema(
            [each for each in prompt.tools if each["function"]["name"] in prompt.must_call]
        )
    elif prompt.tools and prompt.messages[-1]["role"] != "tool":
        schema = None  # it would rule out every call, so it binds only once a tool has answered
    return Sampling(
        max_tokens=prompt.max_tokens,
        n=prompt.n,
        temperature=prompt.temperature,
        top_p=prompt.top_p,
        seed=prompt.seed,
        stop=prompt.stop or None,
        logprobs=prompt.top_logprobs or 0,
        structured_outputs=None if schema is None else StructuredOutputs(schema),
    )


def _shown(chat: ChatFormat, logprobs: Logprobs) -> list[dict[str, Any]]:
    def entry(name: str, logprob: float | None) -> dict[str, Any]:
        text = chat.decode([token_id(name)], control_tokens=True)
        whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {
            "token": text,
            "logprob": IMPOSSIBLE if logprob is None else logprob,
            "bytes": list(text.encode()) if whole else None,
        }

    tops = logprobs.top_logprobs or [None] * len(logprobs.tokens)
    return [
        entry(name, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
        for name, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, tops, strict=True)
    ]
