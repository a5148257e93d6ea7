"""On-policy distillation (GKD, arXiv:2306.13649): a teacher's forward KL, on the student's own samples.

At each position, KL(teacher || student) is the sum over the vocabulary of t * log(t / s) - t + s. No term is
negative, and each is 0 where the two agree. The term of the teacher's likeliest token is computed exactly, so
the student learns of a token that it never samples. The sampled token's term stands for all the others, with
an importance weight.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from millrace_learner.algorithms.algorithm import Algorithm, mean_over_batch
from millrace_learner.algorithms.losses import Targets
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group

if TYPE_CHECKING:
    from torch import Tensor


def _those_scored(groups: list[Group], train: TrainSpec) -> list[list[float | None]]:
    return [[1.0 if each.is_taught else None for each in group.trajectories] for group in groups]


def _forward_kl(targets: Targets, train: TrainSpec) -> Tensor:
    """The cap keeps each token's gradient within 1 + `clip_high` times that of cross-entropy."""
    student_T, fixed_T = targets.logprobs_T, targets.logprobs_T.detach()
    if targets.teacher_T2 is None:  # on a rank that has run out of packs
        return 0 * student_T
    teacher_T, is_likeliest_T = targets.teacher_T2[:, 0], targets.teacher_T2[:, 1] > 0
    cap_T = math.log(train.ratio_bounds[1]) - teacher_T.maximum(fixed_T)
    log_weight_T = (targets.ratio_T.log() - fixed_T).minimum(cap_T).masked_fill(is_likeliest_T, 0.0)
    return (log_weight_T + teacher_T).exp() * (teacher_T - student_T - 1) + (log_weight_T + student_T).exp()


ALGORITHM = Algorithm(weight=mean_over_batch, loss=_forward_kl, advantages=_those_scored)
