"""Production traffic: calls as they were served, and what users said about them."""

import re
import time
from typing import Literal

from msgspec import Struct, field

from millrace_schemas.codec import Stored
from millrace_schemas.messages.groups import Form, Message, Policy, Tool, Turn
from millrace_schemas.messages.reasoning import with_reasoning_apart

Order = Literal["captured", "rated", "corrected"]
"""Calls by when they arrived, when they first had a reward, or when they first had a correction."""
Cursor = tuple[int, int]
"""A call's place in one order: unique, and higher for whatever becomes visible later.

It changes only when explicit feedback takes the place of inferred feedback.
"""
START: Cursor = (-1, -1)
END: Cursor = (2**62, 0)
LOOP_PREFIX = "loop-"
"""Of an episode that the gateway has inferred from a loop of tool calls."""
PLACEHOLDER = re.compile(r"\[(?:EMAIL|PHONE|CARD|REDACTED)\]|\[(?:EMA?I?L?|PHO?N?E?|CAR?D?|RED?A?C?T?E?D?)\Z")
"""What redaction leaves in a text, or its start in a reply that was cut off."""


class Capture(Stored, kw_only=True):
    """One call to a model. With `n` above 1, its first choice."""

    id: str  # the completion's
    model: str  # the bare name
    version: str = ""  # "name@12" or "provider/model"; empty where it was imported
    time: float = field(default_factory=time.time)
    messages: list[Message]
    tools: list[Tool] = []
    form: Form | None = None
    reply: Message | None = None  # none for a failed call, or a prompt that was imported alone
    finish: Literal["stop", "length", "truncated"] = "stop"
    error: str | None = None  # a fault of the version, never of the request
    policy: Policy | None = None  # where one of our versions answered
    turn: Turn | None = None  # less the ids of whatever redaction changed
    stop: list[str] = []  # the ids may end in one, though the reply does not; emptied by redaction
    user: str | None = None
    safety_identifier: str | None = None  # names the user too
    episode: str | None = None
    metadata: dict[str, str] = {}  # a replayed task's fields
    seconds: float = 0.0

    def __post_init__(self) -> None:
        if self.reply:  # an imported call, or one from an earlier release, may have reasoning in its text
            self.reply = with_reasoning_apart(self.reply, sampled_here=self.turn is not None)


class Call(Struct, frozen=True, kw_only=True):
    """What is known of a capture without reading its text."""

    id: str
    cursor: Cursor  # in the order that was asked for
    time: float
    version: str
    fingerprint: str  # in hex; equal for prompts that differ only in case and spacing
    sender: str | None  # a digest of its user, or else of its episode
    replied: bool  # it holds a whole reply
    reward: float | None  # its own latest, or else its episode's
    corrected: bool
    reward_inferred: bool = False


class RatedCapture(Struct):
    capture: Capture
    reward: float | None = None
    correction: Message | None = None

    def __post_init__(self) -> None:
        self.correction = self.correction and with_reasoning_apart(self.correction)


class Outcomes(Struct):
    """How one version did live. A unit is an episode, or else a user, or else a single call."""

    calls: int = 0
    errors: int = 0
    rewards: list[float] = []  # the mean of each rated unit, oldest first
