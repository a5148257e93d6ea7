"""What passes between the judge and a reward's process: MessagePack, each message after its length."""

from typing import Any

import msgspec
from msgspec import Struct

from millrace_schemas.messages import Message, Trajectory

LENGTH_BYTES = 4


class Loaded(Struct):
    """The process's first message: what the function takes, or why there is none."""

    error: str | None = None
    is_async: bool = False
    wants_messages: bool = False
    wants_trajectory: bool = False
    required_fields: list[str] = []
    place: str = ""  # "reward.py line 4"


class Call(Struct):
    id: int
    completion: str
    fields: dict[str, Any]
    messages: list[Message] | None = None
    trajectory: Trajectory | None = None


class Result(Struct):
    id: int
    value: float | None = None
    error: str | None = None
    reason: str | None = None
    metrics: dict[str, float] = {}


def frame(message: Loaded | Call | Result) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
