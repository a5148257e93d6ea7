"""From a batch's groups to the sequences to train on, each with its advantage and its weight."""

from millrace_learner.algorithms.algorithm import Sizes, algorithm_of
from millrace_learner.algorithms.algorithm import TrainingExample as TrainingExample
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group, Turn


def examples_of(groups: list[Group], train: TrainSpec) -> list[TrainingExample]:
    """One example for each turn. A trajectory with no advantage, or no sampled token, is left out."""
    algorithm = algorithm_of(train, imitating=any(group.demonstration for group in groups))
    batch = [
        (group, members)
        for group, advantages in zip(groups, algorithm.advantages(groups, train), strict=True)
        if (members := _trained_in(group, advantages))
    ]
    batch_tokens = sum(tokens for _, members in batch for _, _, tokens in members)
    examples: list[TrainingExample] = []
    for group, members in batch:
        # A quantized job is on-policy, so a ratio would see only rounding. But a rated reply may be old.
        has_ratio = train.quantize == "none" or group.baseline is not None
        group_tokens = sum(tokens for _, _, tokens in members)
        for turns, advantage, tokens in members:
            sizes = Sizes(tokens, group_tokens, batch_tokens, len(members), len(batch))
            weight, number = algorithm.weight(sizes, train) * batch_tokens, len(examples)
            for turn in turns:
                # A grammar's mask raises the sampler's probabilities and not ours, so those give no ratio.
                known = turn.logprobs[: max(0, len(turn.sampled_ids) - turn.constrained) if has_ratio else 0]
                # A NaN of its own, as on the other ranks: examples that shared one would sort differently.
                logprobs = known + [float("nan")] * (len(turn.sampled_ids) - len(known))
                ids = turn.prompt_ids + turn.sampled_ids
                examples.append(
                    TrainingExample(ids, logprobs, advantage, weight, number, tuple(turn.teacher))
                )
    return examples


def _trained_in(group: Group, advantages: list[float | None]) -> list[tuple[list[Turn], float, int]]:
    """Each trajectory's turns, advantage and number of sampled tokens."""
    return [
        (turns, advantage, sum(len(turn.sampled_ids) for turn in turns))
        for trajectory, advantage in zip(group.trajectories, advantages, strict=True)
        if advantage is not None
        and (turns := [each for turn in trajectory.turns for each in turn.stretches()])
    ]
