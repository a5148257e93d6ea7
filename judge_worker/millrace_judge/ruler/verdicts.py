"""Verdicts already given, shared by all judge workers."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from millrace_schemas.codec import Stored, Unreadable
from millrace_services.bus import Bus
from millrace_services.state import Table

KEPT_SECONDS = 7 * 24 * 3600


class Verdict(Struct):
    score: float
    reason: str


class Verdicts(Stored, kw_only=True):
    """One call's worth."""

    verdicts: list[Verdict]


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()


class VerdictCache:
    def __init__(self, bus: Bus, judge_name: str) -> None:
        self._bus, self._judge_name = bus, judge_name
        self._table: Table[Verdicts] | None = None
        self._opening = asyncio.Lock()
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(self, question: object, ask: Callable[[], Awaitable[list[Verdict]]]) -> list[Verdict]:
        """Asks only if nobody has. The same question at the same time waits, then finds the answer kept."""
        async with self._opening:
            table = self._table = self._table or await Table.open(
                self._bus, "verdicts", Verdicts, KEPT_SECONDS
            )
        key = digest(self._judge_name, question)
        async with self._asking.setdefault(key, asyncio.Lock()):
            with contextlib.suppress(Unreadable):
                if kept := await table.get(key):
                    return kept.verdicts
            verdicts = await ask()
            await table.put(key, Verdicts(verdicts=verdicts))
            return verdicts
