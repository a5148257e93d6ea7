"""Extending, forking and sweeping jobs."""
# ruff: noqa: F811

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from millrace_gateway.control.scheduling.judge_check import JudgeCheckRun
from millrace_gateway.control.scheduling.scheduler import Scheduler
from millrace_gateway.records.jobs.forks import begin_fork
from millrace_gateway.records.jobs.leased_job import HeldJob
from millrace_gateway.records.jobs.lifecycle import extend_job, request_of
from millrace_gateway.records.jobs.task_sets import TaskSet
from millrace_gateway.records.models.registry import Registry
from millrace_schemas.api.jobs import JobRequest
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput, Conflict
from millrace_schemas.messages.groups import Group, Policy
from millrace_schemas.messages.judge_checks import JudgeCheck
from millrace_schemas.records.job_definition import SweepRun
from millrace_schemas.records.job_progress import EarlyStop, JudgeVersion
from millrace_schemas.records.stored import ModelRecord
from millrace_services.runtime.job_pins import pin
from millrace_services.storage.retention import collect, saved_optimizers, versions_to_keep
from tests.gateway.projects.belongings import job_request, ok, refusal
from tests.gateway.test_promotion import rig  # noqa: F401
from tests.pipeline import TASK, job_record

NEVER_TIES = "import zlib\ndef score(completion):\n    return zlib.crc32(completion.encode()) / 2**32\n"


def succeeded(**changes):
    job = job_record(steps=2)
    job.step = 2
    job.ledger.issue_up_to(6)
    for index in (0, 1, 2, 4):
        job.ledger.settle(index, "trained")
    job.move("succeeded")
    for name, value in ({"tidied": True} | changes).items():
        setattr(job, name, value)
    return job


async def finished(deployment, id):
    await deployment.events(id)
    return await ok(deployment.http.get(f"/v1/jobs/{id}"))


async def trained_weights(deployment, job):
    folder = (await deployment.stage.state.jobs.require(job["id"])).versions[job["step"]].adapter
    tensors = load_file(deployment.folder / "store" / folder / "adapter_model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors) if "lora_B" in name])


async def groups_at(deployment, job, step):
    return (await ok(deployment.http.get(f"/v1/jobs/{job['id']}/groups", params={"step": step})))["data"]


async def test_extension_equals_the_longer_job_and_a_fork_goes_on_at_its_place(deployment):
    await deployment.start()
    http, train = deployment.http, {"max_staleness": 0, "learning_rate": 0.01}
    whole = await deployment.train(NEVER_TIES, train | {"steps": 4}, name="whole")
    job = await deployment.train(NEVER_TIES, train | {"steps": 2})
    await ok(http.post(f"/v1/jobs/{job['id']}/extend", json={"steps": 2}))
    job = await finished(deployment, job["id"])
    assert (job["status"], job["version"], job["extended_at"]) == ("succeeded", "tiny@4", [2])
    assert (job["groups"], [each["step"] for each in job["evals"]]) == (whole["groups"], [0, 2, 4])
    ours, theirs = [await trained_weights(deployment, each) for each in (job, whole)]
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)

    request = request_of(await deployment.stage.state.jobs.require(job["id"])).model_dump()
    request["fork"] = {"job": job["id"], "step": 2}
    assert "name of its own" in refusal(await http.post("/v1/jobs", json=request))[1]
    (changed := deployment.folder / "changed.py").write_text(NEVER_TIES.replace("return", "return 5 +"))
    request["spec"] |= {"name": "fork", "rewards": [{"type": "python", "function": f"{changed}:score"}]}
    request["spec"]["train"]["steps"] = 1
    sweep = await ok(http.post("/v1/sweeps", json=request | {"vary": {"learning_rate": [1e-9, 0.1]}}))
    for run in sweep["runs"]:
        fork = await finished(deployment, run["job"])
        assert fork["forked_from"] == {"job": job["id"], "step": 2, "version": "tiny@2"}
        assert fork["evals"][0]["reward"] == pytest.approx(5 + job["evals"][1]["reward"])
        tasks = [
            [group["task"] for group in await groups_at(deployment, *at)] for at in ((fork, 1), (job, 3))
        ]
        assert tasks[0] == tasks[1]
        assert {each["name"]: each["value"] for each in fork["plan"]}.items() >= run["values"].items()
    sweep = await ok(http.get(f"/v1/sweeps/{sweep['id']}"))
    first, second = sweep["runs"]
    assert (sweep["finished"], first["difference"], second["difference"]["count"]) == (True, None, 4)
    assert second["difference"]["mean"] == pytest.approx(second["best"]["reward"] - first["best"]["reward"])
    request["fork"]["step"] = 9
    assert "keeps no version of step 9 (kept: 0, " in refusal(await http.post("/v1/jobs", json=request))[1]


def test_extension_takes_up_the_groups_that_the_ending_cancelled():
    job = succeeded()
    assert (job.ledger.cancelled, job.ledger.pending) == (2, set())
    job.extend(3)
    assert (job.ledger.issued, job.ledger.cancelled, job.ledger.pending) == (6, 0, {3, 5})
    assert (job.status, job.last_step, job.finished_at, job.resumes) == ("queued", 5, None, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"status": "running"}, "wait until"),
        ({"status": "cancelled"}, "fork it"),
        ({"tidied": False}, "in a moment"),
        ({"source": "sdk"}, 'base_model = "m@2"'),
        ({"early_stop": EarlyStop("all tied", failed=False)}, "stopped early"),
    ],
)
def test_only_a_job_that_made_all_its_steps_can_be_extended(changes, message):
    with pytest.raises(Conflict, match=message):
        succeeded(**changes).extend(1)


async def test_extension_takes_no_version_number_of_a_newer_job(stage):
    await stage.state.jobs.put("job-1", succeeded())
    await stage.state.models.put("m", ModelRecord(name="m", jobs={"job-1": 0, "job-2": 3}, next_version=9))
    with pytest.raises(Conflict, match="belong to job-2"):
        await extend_job(stage, "job-1", 5)
    with pytest.raises(BadInput, match="more than a job may have"):
        await extend_job(stage, "job-1", 10**7)
    assert (await stage.state.jobs.require("job-1")).status == "succeeded"


@pytest.mark.parametrize(
    ("gated", "first", "promoted", "alpha"),
    [(False, 0.35, "m@3", 0.0074 / 3), (False, 0.8, "m@2", 0.03 / 2), (True, 0.35, "m@3", 0.0074 / 3)],
)
async def test_extension_is_tested_more_strictly_and_displaces_nothing_untested(
    rig,
    gated,
    first,
    promoted,
    alpha,
):
    await rig.start(traffic=False, gated=gated)
    await rig.step(0.3)
    await rig.step(first)
    await rig.until(lambda job: job.tidied)
    await ok(rig.http.post(f"/v1/jobs/{rig.id}/extend", json={"steps": 1}))
    await rig.step(1.0)
    await rig.until(lambda job: job.tidied)
    decision = (await rig.decisions())[0]
    assert ((await rig.state())["current"], decision["version"]) == (promoted, promoted)
    assert decision["evidence"]["held_out"]["alpha"] == pytest.approx(alpha, rel=0.01)
    assert ("m@3 is not promoted: m answers with m@2" in await rig.warnings()) == (promoted == "m@2")


async def test_tidying_by_a_record_from_before_the_extension_keeps_its_steps(stage):
    await stage.blobs.put(key := "jobs/job-1/manifests/00000003-abcd", b"new")
    await collect(stage.blobs, succeeded())
    assert await stage.blobs.get(key) == b"new"


async def test_tidying_by_a_record_from_before_the_extension_leaves_the_job_alone(stage):
    (extended := succeeded()).extend(3)
    await stage.state.jobs.put("job-1", extended)
    await stage.blobs.put(key := "jobs/job-1/messages/large-group", b"new")
    await Scheduler(stage, succeeded(tidied=False), None).run()
    assert not (await stage.state.jobs.require("job-1")).tidied
    assert await stage.blobs.get(key) == b"new"


def test_extension_keeps_the_version_that_the_job_had_ended_with():
    (job := succeeded()).extend(500)
    job.step = 502
    assert 2 in versions_to_keep(job, TrainSpec(eval_every=1000))


async def test_job_of_the_first_release_is_extended_without_optimizer_state(stage):
    job = succeeded(checkpoint="00000002-abcd", optimizers=None, left_over=set())
    job.train_tasks = job.eval_tasks = await task_set(stage, "a")
    await stage.state.jobs.put("job-1", job)
    await Registry(stage).reserve("m", "job-1", 2)
    job = await extend_job(stage, "job-1", 2)
    assert (job.status, saved_optimizers(job), job.ledger.cancelled) == ("queued", [], 2)


async def task_set(stage, prompts, system="old"):
    async def lines():
        for each in prompts:
            messages = [{"role": "system", "content": system}, {"role": "user", "content": each}]
            yield json.dumps({"messages": messages, "origin": f"row {each}"}).encode() + b"\n"

    return (await TaskSet.store(stage.blobs, lines())).id


async def test_fork_holds_out_nothing_that_its_parent_trained_on(stage, monkeypatch):
    async def fork(held_out, step=2):
        spec, tasks = parent.spec | {"name": "fork"}, await task_set(stage, held_out, "new")
        return await begin_fork(
            stage, JobRequest(spec=spec, eval_tasks=tasks, fork={"job": "job-1", "step": step})
        )

    async def no_groups(*_):
        return 0

    monkeypatch.setattr("millrace_gateway.records.jobs.forks._groups_until", no_groups)
    parent = succeeded(train_tasks=await task_set(stage, "abc"), eval_tasks=await task_set(stage, "d"))
    parent.versions[2] = Policy("base", "jobs/job-1/adapters/00000002-abcd")
    await stage.state.jobs.put("job-1", parent)
    assert [(await fork("de")).version, (await fork("bc", step=0)).version] == ["m@2", "m@0"]
    with pytest.raises(BadInput, match=r"2 of the fork's held-out tasks .* such as row b"):
        await fork("dbc")


async def test_judge_that_started_from_the_model_that_it_judged_can_be_deleted(stage):
    async def forget_traffic(name):
        pass

    first, judge, judged = succeeded(), succeeded(id="job-2", name="taste"), succeeded(id="job-3")
    first.versions[2] = judge.versions[0] = Policy("base", "jobs/job-1/adapters/00000002-abcd")
    judge.versions[2] = Policy("base", "jobs/job-2/adapters/00000002-abcd")
    judged.judges, judged.tidied = {"taste": JudgeVersion("taste@2", judge.versions[2])}, False
    registry = Registry(stage)
    for job in (first, judge, judged):
        job.first_version = await registry.reserve(job.name, job.id, 2)
        await stage.state.jobs.put(job.id, job)
    with pytest.raises(Conflict, match="m is judged by"):
        await registry.delete("taste", forget_traffic)
    await stage.state.jobs.change("job-3", lambda job: setattr(job, "tidied", True))
    await registry.delete("taste", forget_traffic)
    with pytest.raises(Conflict, match="its judge taste@2 was deleted"):
        await extend_job(stage, "job-3", 1)
    await registry.delete("m", forget_traffic)
    assert not await stage.state.jobs.all()


async def test_sweep_starts_whole_or_not_at_all_and_its_runs_share_drafted_questions(deployment):
    await deployment.start("gateway")
    http, request = deployment.http, await job_request(deployment.http, deployment.base)
    for vary, message in [
        ({"learning_rate": [1e-4, 7]}, "train.learning_rate"),
        ({"name": ["a", "b"]}, "train.name"),
        ({"seed": [1]}, "at least two"),
        ({"seed": []}, "make 0 runs"),
        ({"warmup": [0, 5]}, "nothing to imitate"),  # found only once the first run exists
    ]:
        status, said = refusal(await http.post("/v1/sweeps", json=request | {"vary": vary}))
        assert (status, message in said) == (400, True), said
    assert [each["status"] for each in (await ok(http.get("/v1/jobs")))["data"]] == ["cancelled"]
    first, second = (await ok(http.post("/v1/sweeps", json=request | {"vary": {"seed": [1, 2]}})))["runs"]
    assert await pin(deployment.stage, second["job"], "questions", ["a"]) == ["a"]
    assert await pin(deployment.stage, first["job"], "questions", ["b"]) == ["a"]


async def test_runs_of_a_sweep_judge_in_the_mode_that_the_first_check_chose(stage):
    for id in ("job-1", "job-2"):
        job = job_record()
        job.id, job.checks_judges, job.sweep = id, True, SweepRun("sweep-1", {}, "job-1")
        await stage.state.jobs.put(id, job)
    for id, mode in (("job-2", "listwise"), ("job-1", "pairwise")):
        run = JudgeCheckRun(held := HeldJob(stage, await stage.state.jobs.require(id)))
        run.receive(Group(ticket=run.ticket, task=TASK, judge_check=JudgeCheck(modes={"": {"ruler": mode}})))
        await run.record()
        assert held.job.judge_check.modes == {"": {"ruler": "listwise"}}
