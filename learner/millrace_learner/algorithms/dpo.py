"""DPO (Direct Preference Optimization, arXiv:2305.18290).

A reply's gain is its log-probability under the policy minus that under the reference, which is the version
that the job starts from. A pair's loss is -log sigmoid(beta * (the chosen's gain - the rejected's gain)).
"""

from statistics import fmean

from millrace_learner.algorithms.algorithm import Algorithm, Gains, TrainingExample, sum_over_tokens
from millrace_learner.algorithms.losses import cross_entropy, sigmoid, softplus
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group


def _whole_pairs(groups: list[Group], train: TrainSpec) -> list[list[float | None]]:
    """Redaction can leave a reply with no token to train on."""
    return [
        [1.0, -1.0]
        if [bool(each.turns) for each in group.trajectories] == [True, True]
        else [None] * len(group.trajectories)
        for group in groups
    ]


def _compare(
    examples: list[TrainingExample], gains_of: Gains, train: TrainSpec
) -> tuple[dict[int, float], dict[str, float]]:
    gains, beta = gains_of(examples), train.preference_beta
    numbers = sorted(gains)
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    margins = [beta * (gains[chosen] - gains[rejected]) for chosen, rejected in pairs]
    advantages = {}
    for (chosen, rejected), margin in zip(pairs, margins, strict=True):
        advantages[chosen] = beta * sigmoid(-margin) / len(pairs)
        advantages[rejected] = -advantages[chosen]
    return advantages, {
        "loss": fmean(softplus(-each) for each in margins),
        "preference_accuracy": fmean(each > 0 for each in margins),
        "chosen_reward": beta * fmean(gains[chosen] for chosen, _ in pairs),
        "rejected_reward": beta * fmean(gains[rejected] for _, rejected in pairs),
    }


ALGORITHM = Algorithm(weight=sum_over_tokens, loss=cross_entropy, advantages=_whole_pairs, compare=_compare)
