"""Holds the packed trainer equal to an objective that is written out as in its paper."""

import random
from statistics import fmean, pstdev
from typing import NamedTuple

import pytest
import torch
from peft import PeftModel

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.checkpoint.checkpoints import CheckpointFiles, Start
from millrace_learner.data import packing
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Turn
from tests.learner.training import gradients, starter
from tests.pipeline import scored_group
from tests.tiny_models import reference_logprobs, reference_model, save_random_adapter

REWARDS = [[1.0, 0.0, 0.25, None], [0.5, 3.0, 2.0, -1.0, 0.0], [0.0, 1.0]]


class Output(NamedTuple):
    """One trajectory, with the tokens of all its turns in a row."""

    logp: torch.Tensor
    old_logp: torch.Tensor
    kl: torch.Tensor
    centered: float  # its reward minus the group's mean
    normalized: float  # that, over the group's standard deviation

    @property
    def ratio(self):
        return (self.logp - self.old_logp).exp()


def mean(values):
    return torch.stack(list(values)).mean()


def surrogate(ratio, advantage, low, high):
    return torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def off_policy_groups(model, drift):
    """Under one system prompt, with 1 to 3 turns each. Some turns have no sampler's log-probabilities."""
    draw = random.Random(0)
    system = draw.choices(range(2, 250), k=9)
    groups = [scored_group(index, rewards) for index, rewards in enumerate(REWARDS)]
    for group in groups:
        task = system + draw.choices(range(2, 250), k=3)
        for number, trajectory in enumerate(group.trajectories):
            prompt, trajectory.turns = task, []
            for turn in range(1 + number % 3):
                reply = draw.choices([3, 4, 5], k=draw.randint(1, 5))
                with torch.no_grad():
                    old = [
                        each + draw.gauss(0, drift)
                        for each in reference_logprobs(model, prompt, reply).tolist()
                    ]
                trajectory.turns.append(Turn(prompt, reply, [] if (number, turn) == (1, 1) else old))
                prompt = (prompt + reply if turn else task) + draw.choices(range(2, 250), k=2)
    return groups


def outputs_of(group, model, reference):
    scored = [each for each in group.trajectories if each.reward is not None]
    rewards = [each.reward for each in scored]
    for trajectory in scored:
        new, old, base = [], [], []
        for turn in trajectory.turns:
            new.append(reference_logprobs(model, turn.prompt_ids, turn.sampled_ids))
            old.append(torch.tensor(turn.logprobs) if turn.logprobs else new[-1].detach())
            base.append(reference_logprobs(reference, turn.prompt_ids, turn.sampled_ids).detach())
        gap, centered = torch.cat(base) - torch.cat(new), trajectory.reward - fmean(rewards)
        yield Output(
            torch.cat(new), torch.cat(old), gap.exp() - gap - 1, centered, centered / pstdev(rewards)
        )


@pytest.fixture
def assert_follows(tiny_model, tmp_path, monkeypatch):
    """`objective` takes one group's outputs. The loss is minus its mean over the groups."""
    monkeypatch.setattr(packing, "SHORTEST_STEM", 4)

    def check(objective, drift=1.0, family="llama", **train):
        base = tiny_model(family)
        save_random_adapter(base, tmp_path / "adapter", 1)
        model = PeftModel.from_pretrained(
            reference_model(base), tmp_path / "adapter", is_trainable=True
        ).eval()
        groups, reference = off_policy_groups(model, drift), reference_model(base)
        loss = -mean(objective(list(outputs_of(group, model, reference))) for group in groups)
        loss.backward()
        expected = gradients(model.parameters())
        assert expected.norm() > 0.01

        trainer = starter(tiny_model, tmp_path)(family, Start(CheckpointFiles(tmp_path / "adapter")), **train)
        examples, computed = examples_of(groups, TrainSpec(**train)), set()
        for trainer.pack_tokens in (1000, 20, 1):
            trainer.scorer.zero_grad()
            metrics = trainer.accumulate(examples)
            computed.add(metrics["computed_tokens"])
            assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
            torch.testing.assert_close(gradients(trainer.parameters.values()), expected, atol=1e-4, rtol=1e-3)
        assert len(computed) > 1 or not trainer.scorer.shares_prefixes  # the packs did differ

    return check
