"""DPO, KTO and on-policy distillation, through every stage. The models are tiny."""

import math

import pytest

from millrace_gateway.control.continuous import feeder
from millrace_gateway.control.continuous.paths import preference_of
from millrace_rollout.demonstrations import transcribe_preferences
from millrace_schemas.config.job import JobSpec
from millrace_schemas.messages.groups import Ticket, Turn
from millrace_schemas.messages.replies import Reply
from millrace_schemas.records.evaluations import CHOSEN_PROBABILITY
from millrace_schemas.records.traffic import RatedCapture
from millrace_services.broker.bus import EVENTS
from tests.gateway.test_evaluation import job_after
from tests.gateway.test_feeding import rig  # noqa: F401
from tests.gateway.test_fine_tuning import SMALL, client, create, finished, reply, upload, user  # noqa: F401
from tests.gateway.test_training_ways import steps_of, tasks, train  # noqa: F401
from tests.gateway.traffic_rig import capture, keep, rate
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def test_openais_dpo_trains_a_version_that_can_then_teach(deployment, train, client, create, tmp_path):  # noqa: F811
    rows = [
        {
            "input": {"messages": [user(f"task {n}")]},
            "preferred_output": [reply("ok")],
            "non_preferred_output": [reply("no")],
        }
        for n in range(9)
    ]
    method = {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.2, "n_epochs": 1, "batch_size": 3}}}
    settings = {"train": SMALL["train"] | {"learning_rate": 0.02}}
    tuned = await finished(deployment, client, await create(rows, method=method, extra_body=settings))
    assert (tuned.method.type, tuned.method.dpo.hyperparameters.beta) == ("dpo", 0.2)
    first, *_, last = steps_of(await deployment.events(tuned.id))
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert last["chosen_reward"] > last["rejected_reward"]
    before, after = (await deployment.http.get(f"/v1/jobs/{tuned.id}")).json()["evals"]
    assert after["parts"]["preference"] > before["parts"]["preference"]
    assert 0 < before["metrics"][CHOSEN_PROBABILITY] < 1

    teacher, distilling = {"teacher": {"model": tuned.fine_tuned_model}}, {"algorithm": "distillation"}
    job, events = await train(teacher, distilling | {"steps": 1})
    assert (job["status"], job["groups"]["trained"], job["groups"]["failed"]) == ("succeeded", 2, 0)
    assert all(each["loss"] > 0 and each["trained_samples"] == 8 for each in steps_of(events))
    assert all(0 < each["parts"]["teacher"] < 1 for each in job["evals"])
    assert (await deployment.http.get(f"/v1/jobs/{job['id']}/groups")).json()["data"]
    name = tuned.fine_tuned_model.partition("@")[0]
    assert "is taught by" in (await deployment.http.delete(f"/v1/models/{name}")).text

    said = [{kind: [reply(text)]} for kind, text in (("chosen", "ok"), ("rejected", "no")) * 2]
    job, events = await train(
        {}, {"algorithm": "kto", "steps": 1}, [a | b for a, b in zip(tasks(4), said, strict=True)]
    )
    assert (job["status"], job["evals"][-1]["count"]) == ("succeeded", 4)
    assert steps_of(events)[0]["loss"] == pytest.approx(0.5, abs=1e-4)

    other = save_tiny_model(tmp_path / "other", phrases=["task"])
    assert "another tokenizer" in (await train({"teacher": {"model": other}}, distilling))[0]
    assert "nothing to teach" in (await train({"teacher": {"model": deployment.base}}, distilling))[0]


def test_a_version_that_has_unlearned_the_chosen_replies_is_not_the_best_however_it_ranks_them():
    scores = [(0.5, 0.4), (0.7, 0.3), (0.99, 0.01)]
    job = job_after(*([{"reward": a, "metrics": {CHOSEN_PROBABILITY: b}}] * 5 for a, b in scores))
    assert job.best_step == 1
    assert "less than half as likely" in job.evals[2].flaw


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("dpo", {"fixed": [("better", 1), ("reply", -1)]}),
        ("kto", {"fixed": [("better", 1), ("reply", -1)], "up": [("reply", 1)], "down": [("reply", -1)]}),
    ],
)
async def test_live_feedback_on_any_version_becomes_preferences(rig, algorithm, expected):  # noqa: F811
    await rig.start()
    spec = {"name": "m", "base_model": "base", "traffic": {"held_out": 1e-6, "replies_per_step": 2}}
    spec = JobSpec.model_validate(spec | {"train": {"algorithm": algorithm}}).model_dump()
    await rig.held.change(lambda job: setattr(job, "spec", spec))
    await rig.restart()
    finishes = {"fixed": "length", "up": "stop", "down": "length", "half": "length", "unrated": "stop"}
    await keep(rig.traffic, *(capture(id, version="big/model", finish=how) for id, how in finishes.items()))
    await rate(rig.traffic, completion_id="half", reward=1)
    await rate(rig.traffic, completion_id="fixed", reward=0, correction="better")
    await rate(rig.traffic, completion_id="up", reward=1)
    await rate(rig.traffic, completion_id="down", reward=0)
    found = {}
    while work := await rig.step():
        for each in work:
            found[each.task.origin] = [(said["content"], sign) for [said], sign in each.task.preferences]
    assert found == expected


@pytest.mark.parametrize(
    ("algorithm", "finish", "content", "trained"),
    [
        ("dpo", "stop", "ab", ["ok$", "ab$"]),
        ("dpo", "length", "ab", ["ok$", "ab"]),
        ("dpo", "length", "", None),
        ("kto", "length", "", ["ok$"]),
    ],
)
async def test_a_cut_off_reply_never_trains_against_ending(algorithm, finish, content, trained):
    class Student:
        async def reply(self, prompt):
            return [
                Reply(message=prompt.given, turn=Turn([0], [*prompt.given["content"].encode(), *b"$"], []))
            ]

    spec = JobSpec.model_validate(
        {"name": "m", "base_model": "b", "traffic": {}, "train": {"algorithm": algorithm}}
    )
    served = capture("a", finish=finish, reply=reply(content) | {"reasoning_content": "hm"})
    work = preference_of(Ticket("job", 0), RatedCapture(served, 0, reply("ok")), spec)
    trajectories = work and await transcribe_preferences(work.task, Student())
    assert (work and [bytes(each.turns[0].sampled_ids).decode() for each in trajectories]) == trained


async def test_kto_goes_on_with_disliked_batches_and_does_not_say_otherwise(rig, monkeypatch):  # noqa: F811
    monkeypatch.setattr(feeder, "MOST_DISLIKED_BATCHES", 1)
    await rig.start()
    spec = {"name": "m", "base_model": "base", "traffic": {"held_out": 1e-6, "replies_per_step": 2}}
    spec = JobSpec.model_validate(spec | {"train": {"algorithm": "kto"}}).model_dump()
    await rig.held.change(lambda job: setattr(job, "spec", spec))
    await rig.restart()
    await keep(rig.traffic, *(capture(str(n), episode="e", user=str(n)) for n in range(4)))
    await rate(rig.traffic, episode_id="e", reward=0)
    assert len(await rig.trained()) == 4
    assert [event.message async for _, event in rig.stage.bus.read(EVENTS, rig.id)] == []


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"train": {"algorithm": "distillation"}}, "needs a .teacher."),
        (
            {"train": {"algorithm": "distillation"}, "teacher": {"model": "m", "base_url": "http://x"}},
            "no base_url",
        ),
        ({"train": {"algorithm": "dpo"}, "teacher": {"model": "m"}}, "remove .teacher."),
        ({"train": {"algorithm": "dpo", "kl": 0.1}}, "remove kl"),
        ({"train": {"algorithm": "dpo", "desirable_weight": 2.0}}, "has no desirable_weight"),
        ({"train": {"algorithm": "kto", "warmup": 5}}, "has no warm-up"),
        ({"train": {"algorithm": "kto"}, "traffic": {"replay": True}}, "feedback alone"),
        ({"train": {"beta": 0.1}}, "set kl"),
    ],
)
def test_settings_that_the_algorithm_would_ignore_are_refused(tables, cause):
    with pytest.raises(ValueError, match=cause):
        JobSpec.model_validate({"name": "m", "base_model": "base", "data": {"train": "t"}} | tables)
