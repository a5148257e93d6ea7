import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.steps.batching import Selection, admit, outcome_of, select
from millrace_learner.steps.step_metrics import step_metrics
from millrace_learner.steps.warmup import after_probe
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import UNFINISHED, Turn, nearly_all_failed
from tests.learner.test_arithmetic import health_after
from tests.learner.test_warmup import probing
from tests.pipeline import job_record, scored_group

THINKING = [{"role": "assistant", "content": "", "reasoning_content": "perhaps 42, but"}]


def failing(rewards, index=0, **fields):
    """Each None is a trajectory that the policy may have made fail."""
    group = scored_group(index, rewards)
    for each in group.trajectories:
        each.ranks_last = each.reward is None
        for name, value in fields.items():
            setattr(each, name, value)
    return group


def advantages(*groups, scale="auto"):
    return [each.advantage for each in examples_of(list(groups), TrainSpec(advantage=scale))]


@pytest.mark.parametrize("scale", ["auto", "center", "deviation", "mean"])
@pytest.mark.parametrize("rewards", [[-1, -2, -3], [-2, -2], [-1], [0, 0], [1, 0], [101, 100], [1e20, 1e20]])
def test_a_failed_trajectory_is_pushed_down_and_ranks_above_no_finished_one(rewards, scale):
    group = failing([*rewards, None])
    *finished, failed = advantages(group, scale=scale)
    assert outcome_of(group, job_record(), 4) == "trained" and failed < 0 and failed <= min(finished)
    metrics = step_metrics(Selection([group], {0: "trained"}), 0)
    assert (metrics["reward"], metrics["unscored"]) == (pytest.approx(sum(rewards) / len(rewards)), 1)


def test_a_failure_among_wins_and_losses_is_a_loss():
    group = failing([1, 0, None])
    group.relative = True
    assert advantages(group)[2] < 0


def test_a_fitted_judges_doubts_among_failures_count_for_little_beside_a_rare_pass():
    rare, failed = scored_group(0, [1, 0, 0, 0]), scored_group(1, [0.01, 0, 0, 0])
    as_passes = advantages(rare)
    rare.graded = failed.graded = True
    found = advantages(rare, failed)
    assert found[:4] == pytest.approx(as_passes) and found[4] == pytest.approx(found[0] / 100)


def test_a_trajectory_whose_tokens_cannot_be_trained_on_stays_out():
    group = failing([0, 1, None])
    group.trajectories[2].turns = [Turn([1], [10**6], [-1.0])]
    admit(group, vocabulary=100, min_reward=None)
    assert advantages(group, scale="center") == [-0.5, 0.5]


def test_a_reply_with_no_answer_gains_nothing_from_a_reward_that_likes_silence():
    group = scored_group(0, [-1, -3, 0])
    group.trajectories[2].messages, group.trajectories[2].finish = THINKING, "length"
    best, worst, silent = advantages(group)
    assert best > 0 > worst == silent


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 0, 1, 1, 2, None]), min_size=2, max_size=5), min_size=1, max_size=3
    ),
    st.sampled_from([(1e-6, 0), (1e-3, 1), (1, 100), (2, -3), (1e9, 0), (1, 1e9)]),
)
def test_outcomes_and_advantages_depend_on_neither_the_scale_nor_the_offset(batch, change):
    def trained(factor, offset):
        moved = ([each if each is None else each * factor + offset for each in rewards] for rewards in batch)
        groups = [failing(rewards, index) for index, rewards in enumerate(moved)]
        return advantages(*(each for each in groups if outcome_of(each, job_record(), 4) == "trained"))

    assert trained(*change) == pytest.approx(trained(1, 0), abs=1e-5)


@pytest.mark.parametrize("level", [0, 1e-4, 1, -3, 1e6])
def test_rewards_that_differ_by_a_billionth_tie(level):
    assert outcome_of(scored_group(0, [level, level + 1e-9]), job_record(), 4) == "tied"


def test_a_model_that_never_finishes_is_warmed_up_and_not_failed():
    job = probing()
    groups = [failing([None] * 2, index, finish="turns", error=UNFINISHED) for index in range(48)]
    assert nearly_all_failed(groups) is None
    assert after_probe(select(groups, job, 4), job).phase == "warmup"
    stop = health_after(groups).early_stop(step=0)
    assert "cut off at max_turns" in stop.reason and not stop.failed


def test_failures_among_wrong_answers_do_not_skip_the_warm_up():
    job = probing()
    groups = [failing([0, 0, None], index) for index in range(4)]
    assert after_probe(Selection(groups, dict.fromkeys(range(4), "trained")), job).phase == "warmup"


@pytest.mark.parametrize(
    ("weights", "rewards", "phase"),
    [
        (None, [100] * 8, "warmup"),
        (None, [100, 101] * 4, "rl"),
        (None, [1] * 8, "rl"),
        ([0.1], [0.1] * 8, "rl"),
        ([100], [100] * 8, "rl"),
        ([-1], [0] * 8, "rl"),
        ([1, 1], [1] * 8, "warmup"),
        ([2, 5], [0, 2] * 4, "warmup"),
    ],
)
def test_a_tie_is_solved_only_at_the_best_reward(weights, rewards, phase):
    job = probing()
    graders = [
        {"type": "number_match", "name": f"n{n}", "weight": each} for n, each in enumerate(weights or [])
    ]
    job.spec["rewards"] = graders or [{"type": "python", "function": "r.py:score"}]
    groups = [scored_group(index, [each] * 2, job) for index, each in enumerate(rewards)]
    assert after_probe(select(groups, job, 4), job).phase == phase


def test_the_share_cut_off_is_a_metric():
    groups = [failing([0, 1, None], finish="length"), scored_group(1, [0])]
    assert step_metrics(Selection(groups, {0: "trained", 1: "failed"}), 0)["cut_off_share"] == 0.75


@pytest.mark.parametrize("reward", [0, -3, 100])
@pytest.mark.parametrize("fields", [{}, {"messages": THINKING}])
def test_a_job_that_learns_nothing_as_all_is_cut_off_names_max_tokens(reward, fields):
    health = health_after([failing([reward] * 4, index, finish="length", **fields) for index in range(48)])
    reason = health.early_stop(step=3).reason
    assert "96 of the last 96 attempts were cut off at max_tokens" in reason and "Raise max_tokens" in reason


def test_a_reward_that_raises_on_every_cut_off_reply_names_max_tokens():
    groups = [failing([None] * 4, index, finish="length") for index in range(24)]
    assert "96 were cut off at max_tokens" in health_after(groups).early_stop(step=0).reason


@pytest.mark.parametrize("rewards", [[[0, 1]], [[1, 1]], [[1, 1], [0, 0]]])
def test_short_answers_that_are_always_cut_off_and_score_well_raise_no_alarm(rewards):
    groups = [failing(rewards[index % len(rewards)], index, finish="length") for index in range(24)]
    health = health_after(groups)
    assert (health.new_warnings(step=3), health.early_stop(step=3)) == ([], None)


@pytest.mark.parametrize(("before", "now", "collapsed"), [([-3, -1], -1, False), ([100, 101], 100, True)])
def test_one_answer_is_a_collapse_by_how_it_ranks_and_not_by_its_sign(before, now, collapsed):
    groups = [scored_group(0, before), *(scored_group(index, [now] * 4, reply="a") for index in range(1, 25))]
    assert bool(health_after(groups).new_warnings(step=3)) == collapsed
