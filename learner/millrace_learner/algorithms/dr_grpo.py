"""Dr. GRPO (Understanding R1-Zero-Like Training, arXiv:2503.20783).

Done: GRPO without its two divisions, by the group's standard deviation and by the trajectory's length. A
constant, `max_tokens`, takes the length's place. There is no KL term unless `kl` is set.
Nothing of the objective is left out. As in the paper, the gradient grows with the scale of the rewards.
"""

from millrace_learner.algorithms.algorithm import Algorithm, Sizes
from millrace_learner.algorithms.losses import clipped_surrogate
from millrace_schemas.config.train import TrainSpec


def _over_a_constant(sizes: Sizes, train: TrainSpec) -> float:
    return 1 / (sizes.groups * sizes.group_size * train.reply_tokens)


ALGORITHM = Algorithm(weight=_over_a_constant, loss=clipped_surrogate)
