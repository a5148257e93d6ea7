"""How a group's trajectories are sampled."""

import hashlib
from dataclasses import dataclass, replace

from millrace_schemas.config.section import Auto
from millrace_schemas.config.train import REPLY_TOKENS, TrainSpec
from millrace_schemas.messages.groups import Message, Ticket, Tool
from millrace_schemas.messages.replies import Prompt


@dataclass(frozen=True)
class Plan:
    count: int
    max_tokens: int
    temperature: float
    seed: int | None = None
    affinity: str = ""
    room_to_think: bool = False

    @classmethod
    def greedy(cls, max_tokens: int | Auto, affinity: str = "") -> "Plan":
        if max_tokens == "auto":
            return cls(1, REPLY_TOKENS, temperature=0, affinity=affinity, room_to_think=True)
        return cls(1, max_tokens, temperature=0, affinity=affinity)

    @classmethod
    def for_ticket(cls, ticket: Ticket, train: TrainSpec) -> "Plan":
        """A held-out task gets one greedy trajectory, as it would in production."""
        greedy = cls.greedy(train.max_tokens, ticket.key)
        if ticket.eval_step is not None:
            return greedy
        seed = _derive(train.seed, ticket.index)
        return replace(greedy, count=train.group_size, temperature=train.temperature, seed=seed)

    def part(self, number: int) -> "Plan":
        """One trajectory of the group, or one call of a trajectory, with a seed of its own."""
        return replace(self, count=1, seed=None if self.seed is None else _derive(self.seed, number))

    def prompt(self, messages: list[Message], tools: list[Tool]) -> Prompt:
        return Prompt(
            messages=messages,
            tools=tools,
            n=self.count,
            max_tokens=self.max_tokens,
            room_to_think=self.room_to_think,
            temperature=self.temperature,
            seed=self.seed,
            affinity=self.affinity,
        )


def _derive(seed: int, number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{number}".encode()).digest()[:4])
