"""The loss of each sampled token. Only tensors' methods are used, so the loop imports this without torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from millrace_schemas.config.train import TrainSpec

if TYPE_CHECKING:
    from torch import Tensor


class Targets(NamedTuple):
    """Some of a batch's sampled tokens, in any order."""

    logprobs_T: Tensor  # under the policy being trained; only these carry a gradient
    ratio_T: Tensor  # the importance ratio: that policy's probability over the sampler's
    advantages_T: Tensor
    # In distillation: the teacher's log-probability, and whether this is the teacher's likeliest token.
    teacher_T2: Tensor | None = None


def cross_entropy(targets: Targets, train: TrainSpec) -> Tensor:
    return -targets.advantages_T * targets.logprobs_T


def truncated_policy_gradient(targets: Targets, train: TrainSpec) -> Tensor:
    """The ratio corrects for staleness, and a ceiling bounds its variance. Every token keeps a gradient."""
    _, ceiling = train.ratio_bounds
    return -targets.ratio_T.clamp(max=ceiling) * targets.advantages_T * targets.logprobs_T


def clipped_surrogate(targets: Targets, train: TrainSpec) -> Tensor:
    """PPO's. A token has no gradient once its ratio has left the bounds in its advantage's direction."""
    logprobs_T, advantages_T = targets.logprobs_T, targets.advantages_T
    ratio_T = targets.ratio_T * (logprobs_T - logprobs_T.detach()).exp()  # the same, with its gradient
    return -(ratio_T * advantages_T).minimum(ratio_T.clamp(*train.ratio_bounds) * advantages_T)


def kl_penalty(logprobs_T: Tensor, reference_T: Tensor) -> Tensor:
    """An estimate of the divergence from the reference that is never negative."""
    gap_T = (reference_T - logprobs_T).clamp(max=20)
    return gap_T.exp() - gap_T - 1


def softplus(value: float) -> float:
    return max(value, 0.0) + math.log1p(math.exp(-abs(value)))


def sigmoid(value: float) -> float:
    return math.exp(-softplus(-value))
