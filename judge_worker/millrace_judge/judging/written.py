"""Verdicts that a judge writes out as JSON: asking for them, and finding them in its reply."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from millrace_judge.judging.judge import BadVerdict, Judge
from millrace_schemas.messages import JudgeUsage, Message

T = TypeVar("T")

REASON_SCHEMA = {"type": "string", "maxLength": 160}
TOKENS_PER_VERDICT = 96
CORRECTION_TOKENS = 96
KEPT_REASON_CHARACTERS = 1000
READ_CHARACTERS = 200_000


class JsonObject(list[tuple[str, Any]]):
    """A JSON object that keeps its repeated keys."""


def closed_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


async def ask_and_correct(
    judge: Judge,
    prompt: list[Message],
    usage: JudgeUsage,
    *,
    schema: dict[str, Any],
    max_tokens: int,
    read: Callable[[str], T],
    wanted: str,
) -> T:
    """If `read` raises BadVerdict, tells the judge why and what is `wanted`, and asks once more."""
    try:
        return read(await judge.write_json(prompt, schema, max_tokens, usage))
    except BadVerdict as error:
        correction = f"\nYour last reply could not be used: {error}. Reply with JSON only, with {wanted}."
    corrected = [*prompt[:-1], {"role": "user", "content": prompt[-1]["content"] + correction}]
    try:
        return read(await judge.write_json(corrected, schema, max_tokens, usage))
    except BadVerdict as error:
        raise BadVerdict(f"the judge's reply could not be used, even after a correction: {error}") from error


def last_answer(text: str, pick: Callable[[Any], T | None]) -> T | None:
    """The last JSON value, among prose and code fences, of which `pick` makes something.

    A broken answer, or the end of reasoning, cancels a draft.
    """
    text = text[-READ_CHARACTERS:]
    decoder = json.JSONDecoder(object_pairs_hook=JsonObject, strict=False)
    opening, position = re.compile(r'\{\s*"|\[\s*\{|</?think(ing)?>'), 0
    answer, thinking = None, False
    while found := opening.search(text, position):
        if found[0].startswith("<"):
            position, thinking = found.end(), not found[0].startswith("</")
            answer = None
            continue
        try:
            value, position = decoder.raw_decode(text, found.start())
            answer = pick(value) or answer
        except (ValueError, RecursionError) as error:
            position = max(found.end(), getattr(error, "pos", len(text)))
            if re.search('"(score|better|reason)"', text[found.start() : position]):
                answer = None
    return None if thinking else answer


def reason_of(entry: dict[str, Any]) -> str:
    return str(entry.get("reason") or "")[:KEPT_REASON_CHARACTERS].encode(errors="replace").decode()
