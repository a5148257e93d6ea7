"""What an algorithm is made of. It knows nothing of packing, ranks or checkpoints."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple

from millrace_learner.algorithms.losses import Targets
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group
from millrace_schemas.messages.turns import TeacherScore
from millrace_services.rewards.advantages import advantages_of

if TYPE_CHECKING:
    from torch import Tensor


class TrainingExample(NamedTuple):
    tokens: list[int]  # ends with the sampled ones
    logprobs: list[float]  # the sampler's, one for each sampled token; NaN where it is not known
    advantage: float
    weight: float = 1.0  # of each sampled token, in the mean over the batch's
    trajectory: int = 0  # the same for all turns of one: the place of its first in the batch
    teacher: tuple[TeacherScore, ...] = ()


Gains = Callable[[list[TrainingExample]], dict[int, float]]
"""By trajectory: its log-probability under the policy, minus that under the reference, if there is one."""
Compare = Callable[[list[TrainingExample], Gains, TrainSpec], tuple[dict[int, float], dict[str, float]]]
"""Gives minus the loss's slope in each trajectory's log-probability, and the step's metrics."""


class Sizes(NamedTuple):
    """What a trajectory's weight may depend on. Only what is trained on counts."""

    tokens: int  # that it sampled, over all its turns
    group_tokens: int
    batch_tokens: int
    group_size: int
    groups: int


def against_the_group(groups: list[Group], train: TrainSpec) -> list[list[float | None]]:
    """Scaled as the table of algorithms says, unless the job sets `advantage`. The dashboard shows these."""
    return advantages_of(groups, train.advantage_scale)


def as_rated(groups: list[Group], train: TrainSpec) -> list[list[float | None]]:
    """1 for a chosen reply, and -1 for a rejected one."""
    return [[sign for _, sign in group.task.preferences] for group in groups]


class Algorithm(NamedTuple):
    """A batch's loss is the sum, over its sampled tokens, of weight * (loss + kl * KL estimate)."""

    weight: Callable[[Sizes, TrainSpec], float]  # of each token of a trajectory
    loss: Callable[[Targets, TrainSpec], "Tensor"]  # of each token
    # Of each trajectory of each group, or None to leave it out.
    advantages: Callable[[list[Group], TrainSpec], list[list[float | None]]] = against_the_group
    # Whose importance ratio the loss gets: each token's own, or the geometric mean over its trajectory.
    ratio: Literal["token", "trajectory"] = "token"
    # For a loss that is no sum over tokens. By the chain rule, its slopes serve as the advantages.
    compare: Compare | None = None


def algorithm_of(train: TrainSpec, imitating: bool) -> Algorithm:
    name = "supervised" if imitating and train.learns_from != "preferences" else train.algorithm
    algorithm: Algorithm = import_module(f"{__package__}.{name}").ALGORITHM
    return algorithm


def sum_over_tokens(sizes: Sizes, train: TrainSpec) -> float:
    return 1.0


def mean_over_batch(sizes: Sizes, train: TrainSpec) -> float:
    """Every token counts the same."""
    return 1 / sizes.batch_tokens


def mean_over_group(sizes: Sizes, train: TrainSpec) -> float:
    """Every group counts the same, and every token within it."""
    return 1 / (sizes.groups * sizes.group_tokens)


def mean_over_trajectory(sizes: Sizes, train: TrainSpec) -> float:
    """Every group counts the same, and every trajectory within it, however long."""
    return 1 / (sizes.groups * sizes.group_size * sizes.tokens)
