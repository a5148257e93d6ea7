import shutil

import pytest

from millrace_gateway.control import pacing
from millrace_gateway.records.evaluation.run import EvaluationRun
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group
from millrace_services.broker.bus import QUEUES, TASKS
from millrace_services.runtime.leases import lease_key
from tests.pipeline import REWARD, TASK, eventually, job_record


def adds_up(job):
    counts = dict(job["groups"])
    return counts.pop("issued") == sum(counts.values())


async def test_job_evaluates_at_the_start_on_schedule_and_at_the_end(deployment):
    await deployment.start()
    job = await deployment.train()
    assert (job["status"], job["step"], job["version"]) == ("succeeded", 3, "tiny@3")
    assert [(each["step"], each["count"]) for each in job["evals"]] == [(0, 4), (2, 4), (3, 4)]
    assert adds_up(job)
    assert job["groups"]["pending"] == 0
    assert [await deployment.stage.bus.depth(lane) for lane in QUEUES] == [0] * len(QUEUES)
    events = await deployment.events(job["id"])
    assert [each["data"]["step"] for each in events if each["kind"] == "step"] == [1, 2, 3]
    assert events[-1]["data"] == {"status": "succeeded", "resumes": 0}
    assert await deployment.events(job["id"], **{"Last-Event-ID": "2"}) == events[2:]
    groups = (await deployment.http.get(f"/v1/jobs/{job['id']}/groups", params={"step": 1})).json()["data"]
    assert {(each["step"], len(each["trajectories"])) for each in groups} == {(0, 4)}


async def test_ratio_is_one_on_fresh_samples_of_every_version(deployment):
    await deployment.start()
    job = await deployment.train(
        train={"max_staleness": 0, "temperature": 0.7, "learning_rate": 0.02, "steps": 4}
    )
    steps = [each["data"] for each in await deployment.events(job["id"]) if each["kind"] == "step"]
    assert [(each["staleness"], each["ratio_error"] < 1e-4) for each in steps] == [(0, True)] * 4
    assert job["groups"]["stale"] == 0


async def test_job_in_which_every_group_ties_makes_no_step_and_says_what_to_try(deployment):
    await deployment.start()
    job = await deployment.train("def score(completion):\n    return 0\n")
    assert (job["status"], job["step"], job["groups"]["trained"]) == ("failed", 0, 0)
    assert "tied, at a mean reward of 0" in job["error"]
    assert "partial credit" in job["error"] and "were cut off at max_tokens" in job["error"]
    groups = (await deployment.http.get(f"/v1/jobs/{job['id']}/groups")).json()["data"]
    assert {attempt["reward"] for group in groups for attempt in group["trajectories"]} == {0}
    assert adds_up(job)


async def test_reward_that_always_raises_fails_the_job_with_its_traceback_until_it_is_mended(deployment):
    await deployment.start()
    job = await deployment.train("def score(completion):\n    return {}['desk']\n")
    assert job["status"] == "failed"
    assert 'reward0.py", line 2' in job["error"]
    assert "KeyError: 'desk'" in job["error"]
    (deployment.folder / "reward0.py").write_text(REWARD)
    await deployment.http.post(f"/v1/jobs/{job['id']}/resume")
    job = await deployment.until(job["id"], lambda job: job["finished_at"])
    assert (job["status"], job["error"], job["step"], adds_up(job)) == ("succeeded", None, 3, True)


def test_failures_that_come_back_first_do_not_end_an_evaluation():
    def failure_after(indexes):
        run = EvaluationRun("job-1", 0, 200)
        tickets = run.issue()
        for index in indexes:
            run.receive(Group(ticket=tickets[index], task=TASK, error="too long"))
        return run.failure()

    assert failure_after(range(0, 96, 3)) is None
    assert failure_after(range(24)) == "24 of 24 attempts got no score: too long"


async def test_model_that_cannot_load_fails_the_job(deployment, tmp_path):
    broken = shutil.copytree(deployment.base, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"torn")
    await deployment.start()
    job = await deployment.train(base_model=str(broken))
    assert job["status"] == "failed"
    assert f"cannot load {broken}" in job["error"]


async def test_stalled_job_says_what_it_waits_for_and_lost_tasks_are_issued_again(deployment):
    await deployment.start("gateway", "learner")
    id = (await deployment.submit(train={"steps": 8})).json()["id"]
    job = await deployment.until(id, lambda job: job["groups"]["issued"] and job["waiting_for"])
    assert "rollout stage, which is not running" in job["waiting_for"]
    assert job["groups"]["issued"] == 4
    await deployment.stage.bus.purge(TASKS, id, ">")
    await deployment.start("rollout", "judge", "inference")
    job = await deployment.until(id, lambda job: job["finished_at"])
    assert (job["status"], job["groups"]["failed"], job["waiting_for"]) == ("succeeded", 0, None)
    assert adds_up(job)


async def test_task_that_the_broker_lists_but_cannot_read_is_issued_again(deployment, monkeypatch):
    monkeypatch.setattr("millrace_gateway.control.scheduling.scheduler.STALLS_TO_CLEAR", 2)
    await deployment.start("gateway")
    bus, id = deployment.stage.bus, (await deployment.submit()).json()["id"]
    listed = await eventually(lambda: bus.queued(TASKS, id))

    async def stale_index(stream, prefix, subjects=bus.subjects):
        return await subjects(stream, prefix) | (listed if stream == TASKS.stream else set())

    monkeypatch.setattr(bus, "subjects", stale_index)
    await bus.purge(TASKS, id, ">")

    async def is_back():
        return listed <= await bus.queued(TASKS, id, by_reading=True)

    assert await eventually(is_back)


async def test_pause_resume_and_cancel(deployment):
    await deployment.start()
    id = (await deployment.submit(train={"steps": 10_000})).json()["id"]

    def ask(action):
        return deployment.http.post(f"/v1/jobs/{id}/{action}")

    await deployment.until(id, lambda job: job["step"] >= 1)
    paused = (await ask("pause")).json()
    assert paused["status"] == "paused"

    async def released():
        leases = deployment.stage.state.leases
        return not any([await leases.get(lease_key(stage, id)) for stage in ("gateway", "learner")])

    await eventually(released)
    await ask("resume")
    await deployment.until(id, lambda job: job["step"] >= paused["step"] + 3)
    cancelled = (await ask("cancel")).json()
    assert (cancelled["status"], cancelled["groups"]["pending"], adds_up(cancelled)) == ("cancelled", 0, True)
    assert (await ask("resume")).status_code == 409


async def test_untrusted_server_refuses_code_urls_and_its_own_folders(deployment):
    await deployment.start("gateway", trust_jobs=False)
    judge = {"type": "ruler", "model": "any", "base_url": deployment.url}
    for spec, wish in [
        ({}, "Python"),
        ({"rewards": [judge]}, "base_url"),
        ({"rewards": [{"type": "ruler"}]}, "folders"),
    ]:
        refused = await deployment.submit(**spec)
        assert (refused.status_code, wish in refused.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("staleness", "last_batch", "window"), [(0, 8, 8), (4, 0, 16), (4, 14, 28), (2, 16, 24)]
)
def test_groups_in_flight_stay_within_the_staleness_bound(staleness, last_batch, window):
    job = job_record(groups_per_step=8)
    job.last_batch = last_batch
    assert pacing.groups_to_have_issued(job, TrainSpec(max_staleness=staleness)) == window


def test_training_waits_for_evaluations_that_fall_behind():
    job = job_record(groups_per_step=8)
    job.step = 2
    assert pacing.groups_to_have_issued(job, TrainSpec(eval_every=1)) == 0
