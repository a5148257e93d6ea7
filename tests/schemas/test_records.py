import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from millrace_schemas.codec import Unreadable, from_json, from_msgpack, to_json
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput, Conflict
from millrace_schemas.messages.groups import Task
from millrace_schemas.names import VersionRef, names_a_version
from millrace_schemas.records.evaluations import Evaluation
from millrace_schemas.records.job import Job
from millrace_schemas.records.ledger import Ledger
from tests.pipeline import job_record


@given(
    st.lists(
        st.tuples(st.sampled_from(["issue", "trained", "tied", "stale", "failed", "end"]), st.integers(0, 20))
    )
)
def test_counts_add_up_whatever_is_repeated(moves):
    ledger = Ledger()
    for move, number in moves:
        if move == "issue":
            ledger.issue_up_to(number)
        elif move == "end":
            ledger.cancel_pending()
        else:
            ledger.settle(number, move)
        settled = ledger.trained + ledger.tied + ledger.stale + ledger.failed + ledger.cancelled
        assert settled + len(ledger.pending) == ledger.issued


def test_ending_a_job_cancels_its_pending_groups_and_is_final():
    job = job_record()
    job.ledger.issue_up_to(3)
    job.move("cancelled")
    assert (job.ledger.cancelled, job.ledger.pending) == (3, set())
    with pytest.raises(Conflict, match="is cancelled"):
        job.move("queued")
    assert from_json(to_json(job), Job) == job


@pytest.mark.parametrize(("rewards", "best"), [([0.5, 0.5], 0), ([0.1, 0.7, 0.7], 2), ([0.1, 0.7, 0.2], 1)])
def test_best_step_needs_a_gain_over_the_start(rewards, best):
    job = job_record()
    job.evals = [Evaluation(step=step, reward=reward, count=9) for step, reward in enumerate(rewards)]
    assert job.best_step == best


def test_newer_format_and_damage_are_named():
    with pytest.raises(Unreadable, match="format 2; upgrade"):
        from_msgpack(msgspec.msgpack.encode({"format": 2}), Task)
    with pytest.raises(Unreadable, match="not a readable Task"):
        from_msgpack(b"\xc1", Task)


def test_top_p_is_refused_for_training_by_name():
    with pytest.raises(ValidationError, match="top_p below 1"):
        TrainSpec(top_p=0.9)


def test_version_names():
    assert [VersionRef.parse(text).number for text in ("a", "a@12", "a@latest")] == [None, 12, "latest"]
    assert [names_a_version(text) for text in ("a@1", "gpt2", "org/a", "/x/a@1")] == [
        True,
        False,
        False,
        False,
    ]
    with pytest.raises(BadInput, match="name@12"):
        VersionRef.parse("a@-1")


def test_a_record_with_thousands_of_evaluations_fits_in_a_message_and_keeps_its_landmarks():
    job, metrics = job_record(), {f"metric number {n}": 0.123456789 for n in range(32)}
    for step in range(2500):
        job.add_evaluation(Evaluation(step=step, reward=float(step == 77), count=9, metrics=metrics))
    assert len(to_json(job)) < 2**18
    assert (job.evals[0].step, job.best_step, job.evals[-1].step, job.evals[-1].metrics) == (
        0,
        77,
        2499,
        metrics,
    )
