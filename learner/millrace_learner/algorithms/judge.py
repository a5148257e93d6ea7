"""A reward model whose score is its own probability of the reply: the geometric mean over the tokens.

The loss is the binary cross-entropy of that probability, against 1 for a good reply and 0 for a bad one.
Probabilities sum to 1, so raising the good replies lowers all those that nobody rated. A classifier's head
could give those any score, and RL would find them.
"""

import math
from collections import Counter

from millrace_learner.algorithms.algorithm import Algorithm, Gains, TrainingExample, as_rated, sum_over_tokens
from millrace_learner.algorithms.losses import cross_entropy
from millrace_schemas.config.train import TrainSpec

HIGHEST_LOGPROB = -1e-4  # a bad reply's loss is infinite at 0


def _compare(
    examples: list[TrainingExample], logprobs_of: Gains, train: TrainSpec
) -> tuple[dict[int, float], dict[str, float]]:
    sums, tokens = logprobs_of(examples), Counter[int]()
    for each in examples:
        tokens[each.trajectory] += len(each.logprobs)
    advantages, total = {}, 0.0
    for number, count in tokens.items():
        mean = min(sums[number] / count, HIGHEST_LOGPROB)
        is_good, rest = examples[number].advantage > 0, -math.expm1(mean)
        advantages[number] = (1.0 if is_good else -math.exp(mean) / rest) / (count * len(tokens))
        total -= mean if is_good else math.log(rest)
    return advantages, {"loss": total / len(tokens)}


ALGORITHM = Algorithm(weight=sum_over_tokens, loss=cross_entropy, advantages=as_rated, compare=_compare)
