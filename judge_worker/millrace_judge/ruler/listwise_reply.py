"""The reply that a listwise judge is asked for, and the reading of what it writes instead."""

import re
from collections import Counter
from typing import Any

from millrace_judge.judging.judge import BadVerdict
from millrace_judge.judging.verdicts import Verdict
from millrace_judge.judging.written import REASON_SCHEMA, JsonObject, closed_object, last_answer, reason_of

Entries = list[tuple[str, dict[str, Any]]]


def reply_schema(count: int) -> dict[str, Any]:
    """The ids are required keys, so constrained decoding can neither skip nor repeat one."""
    verdict = {
        "reason": REASON_SCHEMA,
        # Listed, because a small model may never stop writing a free number's digits.
        "score": {"type": "number", "enum": [0, *(step / 20 for step in range(1, 20)), 1]},
    }
    by_id = {str(number): {"$ref": "#/$defs/verdict"} for number in range(1, count + 1)}
    return closed_object(by_id) | {"$defs": {"verdict": closed_object(verdict)}}


def read_reply(text: str, count: int) -> list[Verdict]:
    """The verdicts on attempts 1 to `count`, from the last answer in the text. Raises BadVerdict."""
    if not (entries := last_answer(text, _entries)):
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


def _entries(value: Any) -> Entries:
    """Takes verdicts keyed by id, or listed with an `id` each, bare or inside one wrapping key."""
    if not isinstance(value, list):
        return []
    if isinstance(value, JsonObject):
        if len(value) == 1 and (wrapped := _entries(value[0][1])):
            return wrapped
        entries = [(name, dict(item)) for name, item in value if isinstance(item, JsonObject)]
    else:
        entries = [(str(dict(item).get("id")), dict(item)) for item in value if isinstance(item, JsonObject)]
    return [(name.lower().removeprefix("attempt").strip(), item) for name, item in entries if "score" in item]


def _verdict(name: str, entry: dict[str, Any]) -> Verdict:
    score = entry["score"]
    if isinstance(score, str) and re.fullmatch(r"[0-9]*\.?[0-9]+", score):
        score = float(score)
    if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= 1:
        raise BadVerdict(f"the score of attempt {name} is {score!r:.40}, not a number from 0 to 1")
    return Verdict(float(score), reason_of(entry))
