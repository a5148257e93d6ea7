"""Conversations as quoted data: one line a message, its text a JSON string that nothing can break out of."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from millrace_schemas.messages import Message

LINE_CHARACTERS = 80  # the least that a kept message gets, when there are too many for all


class Line(NamedTuple):
    speaker: str
    text: str


Transcript = tuple[Line, ...]


def transcript(messages: Sequence[Message]) -> Transcript:
    """All that a judge may see. Call ids are left out, so they cannot make equal attempts differ."""
    lines = []
    for message in messages:
        calls = [call.get("function") or {} for call in message.get("tool_calls") or []]
        speaker = re.sub("[^a-z]", "", str(message.get("role")).lower())[:20].capitalize()
        if message.get("content") or not calls:
            lines.append(Line(speaker, str(message.get("content") or "")))
        lines += [Line("Tool call", f"{call.get('name')}({call.get('arguments') or ''})") for call in calls]
    return tuple(lines)


def size(lines: Transcript) -> int:
    return sum(max(len(line.text), LINE_CHARACTERS) for line in lines)


def quote(text: str) -> str:
    # Beyond JSON's own escapes: other line breaks, and the start of any chat template's control tokens.
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[\x85\u2028\u2029]|<(?=[|\uff5c]|(start|end)_of_)", _escape, quoted)


def show(lines: Transcript) -> str:
    return "\n".join(f"{line.speaker}: {quote(line.text)}" for line in lines)


def shorten(lines: Transcript, characters: int) -> Transcript:
    """Cuts the middle out of the longest messages, and out of the conversation if need be, and says so."""
    if size(lines) <= characters:
        return lines
    most = max(2, characters // LINE_CHARACTERS)
    if len(lines) > most:
        gap = Line("Note", f"[{len(lines) - most} messages left out]")
        lines = (*lines[: most // 2], gap, *lines[most // 2 - most :])
    left, allowed = characters, 0
    for done, length in enumerate(sorted(len(line.text) for line in lines)):
        allowed = max(LINE_CHARACTERS, left // (len(lines) - done))
        if length > allowed:
            break
        left -= length
    return tuple(Line(line.speaker, _cut(line.text, allowed)) for line in lines)


def _cut(text: str, allowed: int) -> str:
    if len(text) <= allowed:
        return text
    half = allowed // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters left out] {text[-half:]}"


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"
