"""The reply that a listwise judge is asked for, and the reading of what it writes instead."""

import json
import re
from collections import Counter
from typing import Any

from millrace_judge.judging.judge import BadVerdict
from millrace_judge.judging.verdicts import Verdict

REASON_CHARACTERS = 160
KEPT_REASON_CHARACTERS = 1000
READ_CHARACTERS = 200_000

Entries = list[tuple[str, dict[str, Any]]]


class _Object(list[tuple[str, Any]]):
    """A JSON object that keeps its repeated keys."""


def reply_schema(count: int) -> dict[str, Any]:
    """The ids are required keys, so constrained decoding can neither skip nor repeat one."""

    def closed(properties: dict[str, Any]) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }

    verdict = {
        "reason": {"type": "string", "maxLength": REASON_CHARACTERS},
        # Listed, because a small model may never stop writing a free number's digits.
        "score": {"type": "number", "enum": [0, *(step / 20 for step in range(1, 20)), 1]},
    }
    by_id = {str(number): {"$ref": "#/$defs/verdict"} for number in range(1, count + 1)}
    return closed(by_id) | {"$defs": {"verdict": closed(verdict)}}


def read_reply(text: str, count: int) -> list[Verdict]:
    """The verdicts on attempts 1 to `count`, from the last answer in the text. Raises BadVerdict."""
    if not (entries := _last_answer(text[-READ_CHARACTERS:])):
        raise BadVerdict("it holds no whole JSON with scores" if text.strip() else "it is empty")
    wanted = [str(number) for number in range(1, count + 1)]
    given = Counter(name for name, _ in entries)
    for problem, names in {
        "unknown": [name for name in given if name not in wanted],
        "repeated": [name for name in given if given[name] > 1],
        "missing": [name for name in wanted if name not in given],
    }.items():
        if names:
            raise BadVerdict(f"{problem} ids: {', '.join(names)!a:.200}")
    by_id = dict(entries)
    return [_verdict(name, by_id[name]) for name in wanted]


def _last_answer(text: str) -> Entries:
    """Looks among prose and code fences. A broken answer, or the end of reasoning, cancels a draft."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object, strict=False)
    opening, position = re.compile(r'\{\s*"|\[\s*\{|</?think(ing)?>'), 0
    entries: Entries = []
    thinking = False
    while found := opening.search(text, position):
        if found[0].startswith("<"):
            position, thinking = found.end(), not found[0].startswith("</")
            entries = []
            continue
        try:
            value, position = decoder.raw_decode(text, found.start())
            entries = _entries(value) or entries
        except (ValueError, RecursionError) as error:
            position = max(found.end(), getattr(error, "pos", len(text)))
            if re.search('"(score|reason)"', text[found.start() : position]):
                entries = []
    return [] if thinking else entries


def _entries(value: Any) -> Entries:
    """Takes verdicts keyed by id, or listed with an `id` each, bare or inside one wrapping key."""
    if not isinstance(value, list):
        return []
    if isinstance(value, _Object):
        if len(value) == 1 and (wrapped := _entries(value[0][1])):
            return wrapped
        entries = [(name, dict(item)) for name, item in value if isinstance(item, _Object)]
    else:
        entries = [(str(dict(item).get("id")), dict(item)) for item in value if isinstance(item, _Object)]
    return [(name.lower().removeprefix("attempt").strip(), item) for name, item in entries if "score" in item]


def _verdict(name: str, entry: dict[str, Any]) -> Verdict:
    score = entry["score"]
    if isinstance(score, str) and re.fullmatch(r"[0-9]*\.?[0-9]+", score):
        score = float(score)
    if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= 1:
        raise BadVerdict(f"the score of attempt {name} is {score!r:.40}, not a number from 0 to 1")
    reason = str(entry.get("reason") or "")[:KEPT_REASON_CHARACTERS]
    return Verdict(float(score), reason.encode(errors="replace").decode())
