import pytest

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.steps.batching import admit, outcome_of, select
from millrace_learner.steps.warmup import ROUND_STEPS, after_probe, after_warmup_step
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.evaluations import Evaluation
from tests.pipeline import job_record, scored_group

MIXED, WRONG, RIGHT, BROKEN = [0, 1], [0, 0], [1, 1], [None, None]


def probing(warmup_steps=0):
    job = job_record(groups_per_step=4)
    job.phase, job.step, job.warmup_steps = "probe", warmup_steps, warmup_steps
    job.versions[warmup_steps] = job.versions[0]
    return job


@pytest.mark.parametrize(
    ("warmup_steps", "rewards", "phase"),
    [
        (0, [WRONG] * 4, "warmup"),
        (0, [MIXED, WRONG, WRONG, WRONG], "rl"),
        (0, [RIGHT] * 4, "rl"),
        (0, [BROKEN] * 4, None),
        (20, [MIXED, WRONG, WRONG, WRONG], "warmup"),
        (20, [MIXED, RIGHT, WRONG, WRONG], "rl"),
    ],
)
def test_a_probe_decides_by_the_share_of_groups_with_a_signal(warmup_steps, rewards, phase):
    job = probing(warmup_steps)
    groups = [scored_group(index, each, job, job.step) for index, each in enumerate(rewards)]
    turning = after_probe(select(groups, job, 4), job)
    assert (turning and turning.phase) == phase


@pytest.mark.parametrize(
    ("warmup", "made", "phase"),
    [
        ("auto", 1, None),
        ("auto", ROUND_STEPS, "probe"),
        ("auto", 100, "rl"),
        (30, ROUND_STEPS, None),
        (30, 30, "rl"),
    ],
)
def test_a_warm_up_goes_in_rounds_unless_its_length_is_set(warmup, made, phase):
    job = probing(made - 1)
    job.warmup_planned = ROUND_STEPS if warmup == "auto" else warmup
    turning = after_warmup_step(job, TrainSpec(warmup=warmup))
    assert (turning and turning.phase) == phase


def test_groups_of_an_earlier_phase_are_settled_at_once_and_never_judge_the_new_model():
    job = probing(warmup_steps=2)
    shown, old, new = (
        scored_group(0, [1], job, 2),
        scored_group(1, MIXED, job, 0),
        scored_group(2, MIXED, job, 2),
    )
    shown.demonstration = True
    selection = select([shown, old, new], job, 4)
    assert (selection.outcomes, selection.leftovers) == ({0: "stale", 1: "stale"}, True)


def test_evaluations_fall_at_the_start_at_the_end_of_the_warm_up_and_from_there_on():
    job = probing(warmup_steps=7)
    assert job.evals_due(5) == [0]
    job.phase, job.step, job.evals = "rl", 13, [Evaluation(step=0, reward=0, count=1)]
    assert job.evals_due(5) == [7, 12]


def test_wins_and_losses_are_advantages_as_they_stand_and_each_environment_has_its_own_scale():
    pairwise, graded, binary = (
        scored_group(0, [1, 1, 0, -1]),
        scored_group(1, [0.6, 0.2]),
        scored_group(2, [1, 0, 0, 0]),
    )
    pairwise.relative = True
    binary.task = type(binary.task)(messages=[], environment="other")
    advantages = [
        each.advantage for each in examples_of([pairwise, graded, binary], TrainSpec(advantage="auto"))
    ]
    assert advantages == pytest.approx([1, 1, 0, -1, 1, -1, 3, -1, -1, -1])


def test_a_teachers_poor_attempt_is_passed_over_and_is_no_failure():
    groups = [scored_group(index, [reward]) for index, reward in enumerate([0.2, 0.9])]
    for group in groups:
        group.demonstration = True
        admit(group, 100, min_reward=0.5)
    assert [(outcome_of(each, probing(), 4), each.cause) for each in groups] == [
        ("tied", None),
        ("trained", None),
    ]


def test_foreign_ids_and_huge_scores_cost_their_attempt():
    group = scored_group(0, [1e308, 0, 1, 1])
    group.trajectories[1].metrics = {"huge": 1e308, "n" * 999: 1.0}
    admit(group, vocabulary=13, min_reward=None)
    assert [each.reward for each in group.trajectories] == [None, 0, 1, None]
    assert group.trajectories[1].metrics == {"n" * 100: 1}
