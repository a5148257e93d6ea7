"""Orders the outcomes: malformed, then wrong, then "I don't know", then right, with a bonus for few turns."""

import re
from typing import Any

DONT_KNOW = "I don't know"
MALFORMED, WRONG, UNSURE, RIGHT = -0.1, 0.0, 0.05, 1.0
TURN_BONUS, MOST_TURNS = 0.01, 10


def score(completion: str, messages: list[dict[str, Any]], answer: str) -> tuple[float, dict[str, float]]:
    results = [each["content"] for each in messages if each["role"] == "tool"]
    answered = messages[-1]["role"] == "assistant"
    correct = answered and plain(completion) == plain(answer)
    if not (answered and results) or any(each.startswith("Error") for each in results):
        reward = MALFORMED
    elif correct:
        reward = RIGHT + TURN_BONUS * (MOST_TURNS - len(results))
    else:
        reward = UNSURE if plain(completion) == plain(DONT_KNOW) else WRONG
    return reward, {"accuracy": correct}


def plain(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
