"""One reply being sampled."""

import random
from concurrent.futures import Future
from dataclasses import dataclass, field

from millrace_inference.adapters import Adapter
from millrace_inference.grammar import Grammar
from millrace_schemas.completions import Sampling


@dataclass(eq=False)
class Sequence:
    adapter: Adapter
    sampling: Sampling
    tokens: list[int]  # the prompt, then what was sampled
    random: random.Random
    grammar: Grammar | None = None
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[dict[int, float]] = field(default_factory=list)
    finished: Future[str] = field(default_factory=Future)  # the finish reason; cancel it to abort

    @property
    def sampled(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.logprobs) :]

    @property
    def stop_strings(self) -> list[str]:
        stop = self.sampling.stop
        return [text for text in ([stop] if isinstance(stop, str) else stop or []) if text]
