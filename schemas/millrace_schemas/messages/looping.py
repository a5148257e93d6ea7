"""Telling a reply that repeats itself. It reads bytes, not words, so it works in every script."""

import math
import re

from millrace_schemas.messages.groups import Group

LONGEST_PIECE = 1000  # bytes
PROBE = 16  # the last bytes of a loop also stand one piece earlier
# The fewest repeats, and the fewest bytes that they fill. A reply that ended by itself may mean its repeats.
UNTIL_CUT_OFF, WITHIN_A_REPLY = (3, 24), (4, 64)
WORD = re.compile(r"[A-Za-z]{2}|(?![A-Za-z])[^\W\d_]")  # which rules, zeros and one-letter tags lack
STRUCTURE = re.compile(rb"[][{}|<>=\t]")
SHORT_LINE = 24  # bytes; the items of a list, or the rows of a table
PHRASE, NEARBY = 8, 200  # bytes: longer than common words, and about two sentences


def loops(group: Group) -> bool:
    """Whether a reply or its reasoning says one thing over and over, where the right answer does not."""
    if isinstance(reference := group.task.fields.get("reference"), str) and _repeats(reference, False):
        return False
    return any(
        _repeats(text, trajectory.finish != "stop")
        for trajectory in group.trajectories
        for message in trajectory.messages
        if message.get("role") == "assistant"
        for text in (message.get("reasoning_content"), message.get("content"))
        if isinstance(text, str)
    )


def repeated_share(text: str) -> float:
    """How much of the prose was said just before. It does not grow with a text's length."""
    outside_code = "".join(text.casefold().split("```")[::2]).encode(errors="replace")
    prose = (line for line in outside_code.splitlines() if not STRUCTURE.search(line))
    data = b" ".join(word for line in prose for word in line.split())
    repeated = sum(
        data.find(data[start : start + PHRASE], max(0, start - NEARBY), start + PHRASE - 1) >= 0
        for start in range(len(data) - PHRASE + 1)
    )
    return repeated / max(1, len(data))


def _repeats(text: str, cut_off: bool) -> bool:
    data = text.rstrip("\ufffd").encode(errors="replace")  # a cut may fall inside a character
    if cut_off and _repeated_ending(data, *UNTIL_CUT_OFF):
        return True
    return any(_prose_repeats(data, len(data) * part // 4) for part in (4, 3, 2))


def _prose_repeats(data: bytes, end: int) -> bool:
    """Up to `end`. In a list, a table, code or JSON, equal values in a row are ordinary."""
    repeats = _repeated_ending(data[:end], *WITHIN_A_REPLY)
    if not WORD.search(repeats.decode(errors="ignore")) or data.count(b"```", 0, end) % 2:
        return False
    lines = data[data.rfind(b"\n", 0, end - len(repeats)) + 1 : end].splitlines()
    return not any(map(STRUCTURE.search, lines)) and max(len(each.strip()) for each in lines) > SHORT_LINE


def _repeated_ending(data: bytes, fewest: int, filled: int) -> bytes:
    """The repeats that it ends with, if any."""
    if len(data) < filled:
        return b""
    end = len(data) - 1
    while (found := data.rfind(data[-PROBE:], max(0, len(data) - PROBE - LONGEST_PIECE), end)) >= 0:
        piece, end = data[found + PROBE :], found + PROBE - 1
        if data.endswith(ending := piece * max(fewest, math.ceil(filled / len(piece)))):
            return ending
    return b""
