import pytest
from hypothesis import given
from hypothesis import strategies as st

from millrace_learner.algorithms.examples import TrainingExample, examples_of
from millrace_learner.data.packing import pack
from millrace_learner.steps.batching import Selection, outcome_of, select
from millrace_learner.steps.health import Health
from millrace_learner.steps.runaway import follow, runaways
from millrace_learner.steps.step_metrics import step_metrics
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Policy, Turn
from tests.pipeline import job_record, scored_group

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=5)


def path_to(one, node):
    return [] if node < 0 else [*path_to(one, one.parents[node]), one.tokens[node]]


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=10), st.sampled_from([0, 4, 9, 1000]))
def test_packs_predict_each_sampled_token_from_its_own_history_and_no_other_token(pairs, budget):
    examples = [
        TrainingExample(prompt + reply, [-1.0] * len(reply), number)
        for number, (prompt, reply) in enumerate(pairs)
    ]
    packs = pack(examples, budget)
    found = [
        (advantage, path_to(one, node), token)
        for one in packs
        for node, token, advantage in zip(one.target_nodes, one.target_ids, one.advantages, strict=True)
    ]
    expected = [
        (n, prompt + reply[:i], reply[i])
        for n, (prompt, reply) in enumerate(pairs)
        for i in range(len(reply))
    ]
    assert sorted(found) == sorted(expected)
    for one in packs:
        paths = [tuple(path_to(one, node)) for node in range(len(one.tokens))]
        assert len(set(paths)) == len(paths)
        assert one.positions == [len(path) - 1 for path in paths]
        assert len(paths) <= max(budget, max(one.positions) + 1)


def test_turns_merge_only_on_an_exact_prefix():
    group = scored_group(0, [1, 0])
    group.trajectories[0].turns = [Turn([1, 2], [3], [-1.0]), Turn([1, 2, 3, 4], [5], [-1.0])]
    group.trajectories[1].turns = [Turn([1, 2], [6, 7], [-1.0, -1.0]), Turn([1, 2, 8], [9], [-1.0])]
    [one] = pack(examples_of([group], TrainSpec(advantage="center")), 100)
    assert (one.tokens, one.parents) == ([1, 2, 3, 4, 6, 8], [-1, 0, 1, 2, 1, 1])
    assert sorted(one.target_ids) == [3, 5, 6, 7, 9]


@pytest.mark.parametrize(
    ("scale", "rewards", "advantages"),
    [
        ("center", [1, 0, None], [0.5, -0.5]),
        ("auto", [1, 0, 0, 0], [3, -1, -1, -1]),
        ("auto", [0.6, 0.2], [1, -1]),
        ("mean", [-1, -3], [0.5, -0.5]),
        ("deviation", [0.5, 0.500002], [-0.01, 0.01]),
    ],
)
def test_advantages(scale, rewards, advantages):
    found = [
        example.advantage for example in examples_of([scored_group(0, rewards)], TrainSpec(advantage=scale))
    ]
    assert found == pytest.approx(advantages)


@pytest.mark.parametrize(
    ("rewards", "step", "outcome"),
    [([0, 1], 2, "trained"), ([0, 1], 1, "stale"), ([1, 1 + 1e-9], 6, "tied"), ([1, None], 6, "failed")],
)
def test_outcome_of_a_group(rewards, step, outcome):
    job = job_record()
    job.step, job.versions = 6, {each: Policy("base", str(each)) for each in range(7)}
    assert outcome_of(scored_group(0, rewards, job, step), job, max_staleness=4) == outcome


def test_group_from_an_abandoned_version_is_not_trained():
    job = job_record()
    job.step, job.versions[1] = 1, Policy("base", "abandoned")
    group = scored_group(0, [0, 1], job, 1)
    job.versions[1] = Policy("base", "made-again")
    assert outcome_of(group, job, 4) == "stale"


def test_spares_stand_in_for_ties_up_to_a_limit():
    job = job_record(groups_per_step=2)

    def selected(*tied):
        groups = [scored_group(index, [1, int(tie)]) for index, tie in enumerate(tied)]
        return (selection := select(groups, job, 4)) and list(selection.outcomes.values())

    assert selected(False, True) is None
    assert selected(False, True, False, False) == ["trained", "tied", "trained"]
    assert selected(True, True, True, False, False) == ["tied", "tied", "tied", "trained"]


def health_after(groups):
    health = Health(groups_per_step=2)
    health.observe(
        Selection(groups, {each.ticket.index: outcome_of(each, job_record(), 4) for each in groups})
    )
    return health


def test_collapse_is_reported_once_within_three_batches_and_then_ends_the_job():
    groups = [scored_group(index, [float(index % 4 == 0)] * 8, reply="card") for index in range(48)]
    health = health_after(groups[:24])
    assert ["collapsed: it answers 'card'" in each for each in health.new_warnings(step=9)] == [True]
    assert (health.new_warnings(step=9), health.early_stop(step=9)) == ([], None)
    assert health_after(groups).early_stop(step=9).failed


def test_one_answer_that_is_always_right_is_no_collapse():
    health = health_after([scored_group(index, [1.0] * 8, reply="yes") for index in range(48)])
    assert health.new_warnings(step=9) == []
    assert not health.early_stop(step=9).failed


def test_scores_of_unjudged_ties_hide_no_collapse_and_stay_out_of_the_reward():
    groups = [scored_group(index, [0.5] * 8, reply="card") for index in range(48)]
    for attempt in (each for group in groups for each in group.trajectories):
        attempt.stand_in = True
    assert "collapsed" in health_after(groups).early_stop(step=9).reason
    mixed = Selection([groups[0], scored_group(1, [0.8, 1.0])], {0: "tied", 1: "trained"})
    assert step_metrics(mixed, 0)["reward"] == pytest.approx(0.9)


def test_some_unscored_attempts_warn_and_nearly_all_fail_the_job():
    some = health_after([scored_group(index, [0, 1, None]) for index in range(24)])
    assert "the reward returned None" in some.new_warnings(1)[0]
    assert some.early_stop(1) is None
    stop = health_after([scored_group(index, [None] * 19 + [1]) for index in range(24)]).early_stop(1)
    assert (stop.failed, stop.reason) == (True, "456 of 480 attempts got no score: the reward returned None")


def test_a_lone_rated_reply_is_pushed_by_its_distance_from_the_baseline():
    groups = [scored_group(index, [reward]) for index, reward in enumerate([1, 0])]
    for group in groups:
        group.baseline = 0.25
    assert [outcome_of(group, job_record(), 0) for group in groups] == ["trained"] * 2
    liked, disliked = (each.advantage for each in examples_of(groups, TrainSpec(advantage="auto")))
    assert (liked / disliked, liked**2 + disliked**2) == pytest.approx((-3, 2))


@pytest.mark.parametrize(
    ("later", "found"),
    [({"length": 90}, ["length"]), ({"entropy": 3}, ["entropy"]), ({"length": 25, "entropy": 0.01}, [])],
)
def test_length_or_entropy_that_runs_away_is_reported(later, found):
    trends, usual = {}, {"length": 10, "entropy": 0.4}
    for metrics in [usual] * 10 + [usual | later] * 10:
        follow(trends, metrics)
    assert list(runaways(trends)) == found
