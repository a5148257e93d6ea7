"""Tokens that were sampled under a grammar, whose mask raised the sampler's probabilities."""

import math

import msgspec
import pytest
import torch

from millrace_learner.algorithms.examples import examples_of
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group, Task, Ticket, Trajectory
from millrace_schemas.messages.turns import CompactTurns, Turn
from tests.learner.training import gradients, starter
from tests.tiny_models import reference_logprobs, reference_model


def examples(turns, algorithm="default"):
    trajectories = [Trajectory(messages=[], turns=each, reward=at) for at, each in enumerate(turns)]
    group = Group(ticket=Ticket("job", 0), task=Task(messages=[]), trajectories=trajectories)
    return examples_of([group], TrainSpec(algorithm=algorithm))


@pytest.mark.parametrize("algorithm", ["default", "gspo"])
def test_fresh_constrained_tokens_train_as_free_ones_do(tiny_model, tmp_path, algorithm):
    model, prompt, replies = reference_model(tiny_model()), [5, 6], ([7, 8, 9], [9, 3, 4])
    free = [Turn(prompt, each, reference_logprobs(model, prompt, each).tolist()) for each in replies]
    # Of the last two tokens, the grammar allowed two alike, and then only one.
    bound = [Turn(prompt, each.sampled_ids, [each.logprobs[0], -0.7, 0.0], constrained=2) for each in free]
    found = []
    for turns in (free, bound):
        trainer = starter(tiny_model, tmp_path)(algorithm=algorithm, zero_stage=0)
        assert trainer.accumulate(examples([[each] for each in turns], algorithm))["ratio_error"] < 1e-4
        found.append(gradients(trainer.parameters.values()))
        trainer.close()
    assert found[0].any()
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3)


def test_reasoning_keeps_its_ratio_however_the_turn_is_stored_or_split():
    turn = Turn([1], [2, 3, 4, 5, 6, 7], [-1.0, -2.0, 0.0, -0.1, -0.2, -0.3], forced=[2], constrained=3)
    stored = msgspec.msgpack.encode(CompactTurns.of([turn]))
    assert msgspec.msgpack.decode(stored, type=CompactTurns).expanded() == [turn]
    known = [
        [None if math.isnan(value) else value for value in each.logprobs]
        for each in examples([[turn], turn.stretches(skipped=[4])])
    ]
    assert known == [[-1.0, -2.0], [None] * 3, [-1.0, -2.0], [None], [None]]
