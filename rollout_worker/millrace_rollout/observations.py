"""Reading what an environment's `setup` and `step` return."""

import json
import reprlib
from typing import Any

from millrace_rollout.agent_wire import Outcome
from millrace_schemas.errors import BadInput
from millrace_schemas.messages import Message, Tool
from millrace_services.user_code.returns import read_details, read_reward, shorten

STEP_KEYS = ("observation", "reward", "done", "info")
MOST_MESSAGES = 64


def read_setup(returned: Any, limit: int) -> Outcome:
    if isinstance(returned, dict) and "observation" in returned:
        returned = returned["observation"]
    return Outcome(observation=_messages(returned, limit))


def read_step(returned: Any, limit: int) -> Outcome:
    if isinstance(returned, tuple) and len(returned) in (3, 4):
        returned = dict(zip(STEP_KEYS, returned, strict=False))
    if not isinstance(returned, dict) or not returned.keys() & set(STEP_KEYS[:3]):
        raise BadInput(
            f"step returned {reprlib.repr(returned)}; return a dict with observation, reward and done"
        )
    info = returned.get("info")
    details = info if isinstance(info, dict) else {}
    reward = returned.get("reward")
    return Outcome(
        observation=_messages(returned.get("observation"), limit),
        reward=read_details(details) if reward is None else read_reward((reward, details)),
        done=bool(returned.get("done")),
    )


def read_tools(tools: Any) -> list[Tool]:
    """In OpenAI's shape, with or without the `function` around each."""
    try:
        functions = [each.get("function", each) for each in json.loads(json.dumps(tools or []))]
        if all(isinstance(each["name"], str) for each in functions):
            return [{"type": "function", "function": each} for each in functions]
    except (TypeError, ValueError, KeyError, AttributeError):
        pass
    raise BadInput('an environment\'s `tools` must be a list such as [{"name": "...", "parameters": {...}}]')


def _messages(observation: Any, limit: int) -> list[Message]:
    """Messages keep their roles. Anything else is the user's text, or its JSON."""
    if observation is None:
        return []
    listed = observation if isinstance(observation, list) and observation else [observation]
    if not all(isinstance(each, dict) and each.get("role") in ("system", "user", "tool") for each in listed):
        listed = [{"role": "user", "content": observation}]
    share = limit // min(len(listed), MOST_MESSAGES)
    return [
        {"role": each["role"], "content": shorten(_text(each.get("content")), share)}
        for each in listed[:MOST_MESSAGES]
    ]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
