import hashlib
from collections import Counter

import pytest

from millrace_gateway.control.continuous import budget
from millrace_gateway.control.continuous.held_out import in_proportion
from millrace_gateway.control.continuous.paths import (
    assignment_of,
    dislikes_after,
    moving_baselines,
    open_ways,
    task_of,
)
from millrace_gateway.control.continuous.picking import Picker, without_dominant_senders
from millrace_gateway.control.continuous.rewinding import rewind, rewind_cause
from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.traffic import BudgetSpec, TrafficSpec
from millrace_schemas.messages.groups import JudgeUsage, Policy, Ticket
from millrace_schemas.records.feed import Dislikes, Feed, Repeats
from millrace_schemas.records.stored import ModelRecord
from millrace_schemas.records.traffic import START, Call, Capture, RatedCapture
from tests.pipeline import job_record

USER = {"role": "user", "content": "hi"}


def call(number, prompt=None, **changes):
    fingerprint = hashlib.sha256(str(number if prompt is None else prompt).encode()).hexdigest()
    plain = {"time": 0.0, "version": "m@0", "sender": None, "replied": True}
    unrated = {"reward": None, "corrected": False}
    return Call(id=str(number), cursor=(number, 0), fingerprint=fingerprint, **plain | unrated | changes)


def batches(calls, size, tested_on=(), **spec):
    picker, found = Picker(TrafficSpec(**{"held_out": 0.0} | spec), Repeats(START), tested_on), []
    while True:
        picker.read([each for each in calls if each.cursor > picker.cursor], lambda _: True, size)
        if len(picker.chosen) < size:
            return found
        found.append(picker.take())


def test_no_user_has_more_than_their_share_of_a_batch():
    calls = [call(n, sender="loud" if n % 10 else f"quiet {n}") for n in range(1000)]
    found = batches(calls, 8)
    assert len(found) > 10
    assert {sum(each.sender == "loud" for each in batch) for batch in found} == {2}


def test_one_user_cannot_supply_a_trial():
    calls = [call(n, sender="loud" if n < 900 else f"quiet {n}") for n in range(930)]
    senders = [each.sender for each in without_dominant_senders(calls, 0.25, 500)]
    assert (len(senders), senders.count("loud")) == (40, 10)


def test_a_repeated_prompt_trains_once_in_a_batch_and_twice_in_a_day():
    calls = [call(n, "same" if n % 2 else None, time=86_400 * (n // 100)) for n in range(200)]
    counts = [sum(int(each.id) % 2 for each in batch) for batch in batches(calls, 4)]
    assert (max(counts), sum(counts)) == (1, 4)


def test_the_held_out_share_is_the_same_prompts_in_any_order_and_never_trains():
    def trained(prompts):
        calls = [call(number, prompt) for number, prompt in enumerate(prompts)]
        return {batch[0].fingerprint for batch in batches(calls, 1, {call(7).fingerprint}, held_out=0.2)}

    forwards = trained(range(500))
    assert forwards == trained(reversed(range(500)))
    assert 370 < len(forwards) < 430
    assert call(7).fingerprint not in forwards


def continuous_job():
    job = job_record(groups_per_step=2)
    job.spec["traffic"], job.feed = {}, Feed()
    return job, JobSpec.model_validate({"name": "m", "base_model": "b", "traffic": {"recent_versions": 2}})


def test_ratings_train_from_recent_versions_but_never_from_abandoned_ones():
    job, spec = continuous_job()
    job.step = 100
    model = ModelRecord(name="m", promotions=[0, 10, 20], abandoned=[30, 99])
    wanted = open_ways(job, spec, model)["ratings"].wanted
    numbers = (0, 10, 20, 30, 50, 99, 100)
    assert [number for number in numbers if wanted(call(1, version=f"m@{number}"))] == [10, 20, 100]


def test_an_upstream_is_distilled_before_anything_is_replayed():
    (job, spec), model = continuous_job(), ModelRecord(name="m", upstream="big/model")
    ways = open_ways(job, spec, model)
    assert "replay" not in ways
    offered = [{"version": "big/model"}, {"version": ""}, {"version": "big/model", "reward": 0.0}, {}]
    assert [ways["distil"].wanted(call(1, **each)) for each in offered] == [True, True, False, False]
    job.feed.batches["distil"] = 100
    assert {"distil", "replay"} & set(open_ways(job, spec, model)) == {"replay"}


def test_rolling_back_the_version_that_training_went_back_to_takes_it_further_back():
    (job, _), model = continuous_job(), ModelRecord(name="m", promotions=[0, 16], abandoned=[32])
    job.step, job.versions[16], job.feed.batches["distil"] = 39, Policy("base", "a16"), 100
    assert rewind_cause(job, model) == "m@32 was rolled back"
    rewind(job, model)
    assert (job.versions[40].adapter, rewind_cause(job, model), job.feed.batches) == (
        "a16",
        None,
        {"distil": 100},
    )
    model.promotions, model.abandoned = [0], [32, 16]
    assert rewind_cause(job, model) == "m@16 was rolled back"
    rewind(job, model)
    assert (job.versions[41].adapter, rewind_cause(job, model), job.feed.batches) == (None, None, {})


def test_a_reply_that_was_disliked_after_it_was_picked_is_not_distilled():
    capture = Capture(id="c", model="m", messages=[USER], reply={"role": "assistant", "content": "x"})
    assert assignment_of("distil", Ticket("j", 0), RatedCapture(capture, 0), TrafficSpec()) is None


def test_corrections_fill_no_more_of_a_trial_than_complaints_do_of_all_calls():
    corrected = [call(n, corrected=True) for n in range(100)]
    liked, silent = (
        [call(n, reward=1.0) for n in range(100, 145)],
        [call(n, reward=None) for n in range(145, 1000)],
    )
    answered = corrected + liked
    assert Counter(each.corrected for each in in_proportion(answered, answered + silent, 1)) == {
        True: 5,
        False: 45,
    }
    assert in_proportion(corrected, corrected + silent, 1) == []
    assert in_proportion(answered, answered, 1) == answered


def test_each_rating_is_measured_against_those_before_it():
    assert moving_baselines([1, 0], None) == ([0.5, 0.525], pytest.approx(0.49875))
    assert moving_baselines([1], 0.0) == ([0.0], pytest.approx(0.05))


@pytest.mark.parametrize(
    ("ratings", "good_reward", "counts"),
    [
        ([[0, 0], [0, 0], [0, 1], [0, 0], [1, 1]], 1, [1, 2, 0, 1, 0]),
        ([[0.9, 0.9], [0, 0.9], [0.9, 0.9], [0, 0]], 1, [0, 0, 0, 1]),
        ([[-1, 0], [0, 0], [-1, -1]], 1, [0, 0, 1]),
        ([[0, 0], [-1, -1]], 0, [0, 1]),
        ([[5, 5], [3, 3], [1, 1], [2, 2]], 4, [0, 0, 1, 0]),
    ],
)
def test_only_the_bottom_of_a_scale_counts_as_disliked(ratings, good_reward, counts):
    dislikes = Dislikes()
    assert [
        (dislikes := dislikes_after(dislikes, each, good_reward, 0)).batches for each in ratings
    ] == counts


def test_a_reply_is_not_imitated_when_its_correction_has_been_deleted():
    capture = Capture(id="c", model="m", messages=[USER], reply={"role": "assistant", "content": "x"})
    assert assignment_of("corrections", Ticket("j", 0), RatedCapture(capture), TrafficSpec()) is None


def test_only_the_correction_of_a_conversation_is_imitated():
    said, fixed = ({"role": "assistant", "content": text} for text in ("said", "fixed"))
    capture = Capture(id="c", model="m", messages=[USER, said, USER], reply=said, metadata={"plan": "pro"})
    made = assignment_of("corrections", Ticket("j", 0), RatedCapture(capture, 0, fixed), TrafficSpec())
    assert made.demonstration
    assert made.task.messages == [USER, said | {"weight": 0}, USER, fixed]
    fields = [task_of(RatedCapture(capture, reward), TrafficSpec()).fields for reward in (1, 0, None)]
    assert fields == [{"plan": "pro", "reference": "said"}, {"plan": "pro"}, {"plan": "pro"}]


@pytest.mark.parametrize(
    ("reader", "limits", "spent"),
    [
        ({"base_url": "http://127.0.0.1:1/v1"}, {}, "20000000 judge tokens"),
        ({"base_url": "http://127.0.0.1:1/v1"}, {"judge_tokens": 10**8}, None),
        ({"base_url": "http://127.0.0.1:1/v1"}, {"judge_spend": 50, "judge_price": [1, 1]}, None),
        ({}, {}, None),
    ],
)
def test_a_hosted_reader_has_a_limit_unless_the_job_sets_its_own(reader, limits, spent):
    job, _ = continuous_job()
    job.judge_usage = JudgeUsage(1, 20_000_000)
    traffic = TrafficSpec(reader={"model": "reader"} | reader, budget=limits)
    assert budget.judging_spent(job, traffic.budget) == spent


def test_each_budget_stops_its_own_work_until_the_next_day():
    job, _ = continuous_job()
    limits = BudgetSpec(steps=5, tokens=1000, judge_spend=1.0, judge_price=[1.0, 4.0])
    budget.begin_day(job, "2030-01-01")
    job.feed.issued, job.tokens, job.judge_usage = 4, 999, JudgeUsage(1, 500_000, 100_000)
    assert (budget.training_spent(job, limits), budget.judging_spent(job, limits)) == (None, None)
    job.tokens, job.judge_usage.completion_tokens = 1000, 125_000
    assert (budget.training_spent(job, limits), budget.judging_spent(job, limits)) == (
        "1000 tokens",
        "1 for judges",
    )
    assert budget.judging_spent(job, BudgetSpec(judge_tokens=600_000)) == "600000 judge tokens"
    budget.begin_day(job, "2030-01-02")
    assert (budget.training_spent(job, limits), budget.judging_spent(job, limits)) == (None, None)
