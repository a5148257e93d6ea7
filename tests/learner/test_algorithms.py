import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError

from millrace_learner.algorithms.examples import examples_of
from millrace_schemas.config.algorithms import ALGORITHMS
from millrace_schemas.config.train import TrainSpec
from tests.learner.papers import assert_follows, mean, surrogate  # noqa: F401
from tests.learner.training import batch, gradients, starter
from tests.pipeline import scored_group


def grpo(group):
    return mean((surrogate(o.ratio, o.normalized, 0.2, 0.2) - 0.04 * o.kl).mean() for o in group)


def grpo_as_set(group):
    return mean(surrogate(o.ratio, o.centered, 0.5, 0.1).mean() for o in group)


def dr_grpo(group):
    return mean(surrogate(o.ratio, o.centered, 0.2, 0.2).sum() / 16 for o in group)


def dapo(group):
    return torch.cat([surrogate(o.ratio, o.normalized, 0.2, 0.28) for o in group]).mean()


def cispo(group):
    return torch.cat([o.ratio.clamp(max=5).detach() * o.normalized * o.logp for o in group]).mean()


@pytest.mark.parametrize(
    ("objective", "train"),
    [
        (grpo, {"algorithm": "grpo", "kl": 0.04}),
        (grpo_as_set, {"algorithm": "grpo", "advantage": "center", "clip_low": 0.5, "clip_high": 0.1}),
        (dr_grpo, {"algorithm": "dr_grpo", "max_tokens": 16}),
        (dapo, {"algorithm": "dapo"}),
        (cispo, {"algorithm": "cispo"}),
    ],
)
def test_loss_and_gradient_are_the_papers_in_any_packs(assert_follows, objective, train):  # noqa: F811
    assert_follows(objective, **train)


@pytest.mark.parametrize(
    "algorithm", [name for name, each in ALGORITHMS.items() if each.learns_from == "rewards"]
)
def test_demonstrations_count_alike_under_every_algorithm(algorithm):
    group = scored_group(0, [1, None])
    group.demonstration, group.trajectories[0].turns[0].sampled_ids = True, [7, 8, 9]
    examples = examples_of([group], TrainSpec(algorithm=algorithm))
    assert [(each.advantage, each.weight) for each in examples] == [(1, 1), (1, 1)]


def test_warm_up_is_cross_entropy_whatever_the_algorithm(tiny_model, tmp_path):
    trainers = [starter(tiny_model, tmp_path)(algorithm=each) for each in ("default", "grpo")]
    for trainer in trainers:
        trainer.begin([each._replace(advantage=1.0) for each in batch()], "warmup")
    assert torch.equal(*(gradients(each.parameters.values()) for each in trainers))


@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
def test_tokens_that_the_sampler_held_impossible_leave_the_gradient_finite(algorithm, tiny_model, tmp_path):
    examples = [each._replace(logprobs=[-9999.0] * len(each.logprobs)) for each in batch()]  # vLLM's floor
    assert starter(tiny_model, tmp_path)(algorithm=algorithm).update(examples) is not None


def test_every_algorithm_makes_examples_without_torch():
    """The loop makes them, and must answer the broker while another thread is still importing torch."""
    modules = ", ".join(f"millrace_learner.algorithms.{name}" for name in [*ALGORITHMS, "supervised"])
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"algorithm": "ppo"}, "'ppo' is no known algorithm; use one of default, grpo"),
        ({"algorithm": "dr_grpo", "advantage": "deviation"}, '"dr_grpo" is defined by advantage = "center"'),
        ({"algorithm": "cispo", "clip_low": 0.2}, '"cispo" has no clip_low'),
        ({"clip_low": 0.2}, '"default" has no clip_low'),
        ({"algorithm": "grpo", "objective": "supervised"}, "algorithm is for RL"),
        ({"clip_high": 0.2, "objective": "supervised"}, "clip_high is for RL"),
    ],
)
def test_setting_that_does_not_fit_the_algorithm_is_refused_by_name(train, said):
    with pytest.raises(ValidationError, match=said):
        TrainSpec(**train)
