"""Cross-entropy on demonstrations: for `objective = "supervised"`, and for any algorithm's warm-up."""

from millrace_learner.algorithms.algorithm import Algorithm, mean_over_batch
from millrace_learner.algorithms.losses import cross_entropy
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group


def _all_alike(groups: list[Group], train: TrainSpec) -> list[list[float | None]]:
    return [[1.0 if group.demonstration else None] * len(group.trajectories) for group in groups]


ALGORITHM = Algorithm(weight=mean_over_batch, loss=cross_entropy, advantages=_all_alike)
