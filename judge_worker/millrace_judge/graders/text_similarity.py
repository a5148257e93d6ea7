"""The `text_similarity` reward. Each metric is twice what two texts share, over the sum of their lengths."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from millrace_judge.calls import text_with_calls
from millrace_judge.graders.reference import reference_text
from millrace_judge.scores import Score
from millrace_schemas.messages import Task, Trajectory
from millrace_schemas.reward_spec import TextSimilarity

COMPARED_CHARACTERS = 20_000
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character counts as a word
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


def words(text: str) -> list[str]:
    return WORD.findall(text.casefold()) or text.split()


def shared_in_any_order(first: Sequence[str], second: Sequence[str]) -> int:
    return (Counter(first) & Counter(second)).total()


def shared_in_order(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of the longest common subsequence, with each row of the usual table as one integer."""
    places: dict[str, int] = defaultdict(int)
    for place, item in enumerate(first):
        places[item] |= 1 << place
    row = ones = (1 << len(first)) - 1  # a 0 wherever the row's value goes up
    for item in second:
        matches = row & places[item]
        row = ((row + matches) | (row - matches)) & ones
    return len(first) - row.bit_count()


METRICS: dict[str, tuple[Callable[[str], Sequence[str]], Callable[[Sequence[str], Sequence[str]], int]]] = {
    "rouge_l": (words, shared_in_order),
    "token_f1": (words, shared_in_any_order),
    "fuzzy": (list, shared_in_order),
}


def text_similarity(reward: TextSimilarity, task: Task, attempt: Trajectory) -> Score:
    last = next((each for each in reversed(attempt.messages) if each["role"] == "assistant"), {})
    texts = text_with_calls(last).strip(), reference_text(reward, task)
    split, shared = METRICS[reward.metric]
    reply, reference = (split(text[:COMPARED_CHARACTERS]) for text in texts)
    similarity = 2 * shared(reply, reference) / (len(reply) + len(reference))
    # What lies beyond the compared part counts by its length, so padding is never free.
    shorter, longer = sorted(max(len(text), COMPARED_CHARACTERS) for text in texts)
    return Score(similarity * shorter / longer)
