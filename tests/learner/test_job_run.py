import contextlib

import pytest
import safetensors.torch

from millrace_learner.checkpoint.checkpoints import Checkpoints, TrainerSnapshot
from millrace_learner.loop.compute import Compute
from millrace_learner.loop.job_run import MOST_STARTS, JobRun
from millrace_learner.loop.job_slots import JobSlots, Slot
from millrace_learner.training.trainer import Trainer
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.evaluations import Evaluation
from millrace_schemas.records.stored import Batch, Manifest
from millrace_services.broker.bus import EVENTS, SCORED, WEIGHTS
from millrace_services.storage.blobs import Blobs
from millrace_services.storage.layout import checkpoint_id
from millrace_services.storage.retention import collect, note_optimizer, prune, versions_to_keep
from tests.pipeline import committed_manifests, eventually, job_record, running, scored_group


class Rig:
    def __init__(self, stage, job):
        self.stage, self.job, self.compute = stage, job, Compute(stage.settings)
        self.store = stage.settings.home_path / "store"

    def learner(self):
        return JobRun(self.stage, self.job, self.compute, JobSlots(1), Slot()).run()

    @contextlib.asynccontextmanager
    async def until_drained(self):
        """A learner that is then told to stop. One under `running` is killed."""
        async with running(self.learner()) as [learner]:
            yield
            self.stage.stopping.set()
            await learner
        self.stage.stopping.clear()

    def updates(self, job):
        """Those that AdamW had counted at the job's checkpoint."""
        return safetensors.torch.load_file(self.store / "jobs/job-1/optimizers" / job.checkpoint)["step"]

    async def warnings(self):
        events = self.stage.bus.read(EVENTS, self.job.id)
        return [event.message async for _, event in events if event.kind == "warning"]

    async def send(self, *indexes):
        for index in indexes:
            group = scored_group(index, [0, 1], self.job)
            await self.stage.bus.send(SCORED, group.ticket, group)

    async def settled(self):
        """The job, once the learner has acked everything."""

        async def acked():
            return not await self.stage.bus.depth(SCORED)

        await eventually(acked)
        return await self.stage.state.jobs.require(self.job.id)

    def trained_by_step(self, job):
        return [sorted(each.groups) for each in committed_manifests(self.store, job.id, job.step)]


@pytest.fixture
async def rig(stage, tiny_model, without_inference):
    job = job_record(tiny_model(), groups_per_step=2, lora_rank=2)
    job.ledger.issue_up_to(6)
    await stage.state.jobs.put(job.id, job)
    return Rig(stage, job)


async def test_redelivered_group_is_trained_once(rig):
    async with running(rig.learner()):
        await rig.send(0, 0, 1)
        await rig.settled()
    async with running(rig.learner()):
        await rig.send(1, 0, 99, 2, 3)
        job = await rig.settled()
    assert rig.trained_by_step(job) == [[0, 1], [2, 3]]
    assert (job.ledger.trained, job.ledger.pending) == (4, {4, 5})
    seen = job.rewards_seen[""]  # from which the gate knows how large a loss can be
    assert (seen.count, seen.lowest[0], seen.highest[-1]) == (8, 0, 1)
    assert [each.policy async for _, each in rig.stage.bus.read(WEIGHTS, job.id)] == [job.versions[2]]


async def test_learner_that_was_replaced_mid_step_commits_nothing(rig, monkeypatch):
    write = Checkpoints.write

    async def write_then_lose_the_job(*arguments):
        await rig.stage.state.jobs.change(rig.job.id, lambda job: setattr(job, "learner", "successor"))
        return await write(*arguments)

    await rig.send(0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "write", write_then_lose_the_job)
        await rig.learner()
    assert (await rig.stage.state.jobs.require(rig.job.id)).step == 0
    async with running(rig.learner()):
        job = await rig.settled()
    assert rig.trained_by_step(job) == [[0, 1]]
    assert [path.name for path in (rig.store / "jobs/job-1/adapters").iterdir()] == [job.checkpoint]


async def test_next_batch_is_computed_while_a_step_is_saved(rig, monkeypatch):
    write, accumulate, computed = Checkpoints.write, Trainer.accumulate, []

    def count(*arguments):
        computed.append(accumulate(*arguments))
        return computed[-1]

    async def write_slowly(checkpoints, job, *arguments):
        if not job.step:
            await rig.send(4, 5)
            await eventually(lambda: len(computed) == 2)
            await rig.send(2, 3)  # older, but too late to displace the batch that was begun
        return await write(checkpoints, job, *arguments)

    async def trained():
        return (await rig.stage.state.jobs.require(rig.job.id)).step == 3

    monkeypatch.setattr(Trainer, "accumulate", count)
    monkeypatch.setattr(Checkpoints, "write", write_slowly)
    await rig.send(0, 1)
    async with rig.until_drained():
        await eventually(trained)
        job = await rig.settled()
    assert rig.trained_by_step(job) == [[0, 1], [4, 5], [2, 3]]
    assert len(computed) == 3
    assert rig.updates(job) == 3


async def test_crash_while_saving_resumes_from_the_last_whole_checkpoint(rig, monkeypatch):
    put = Blobs.put

    async def die_at_the_second_manifest(blobs, key, content):
        if "manifests/00000002" in key:
            raise OSError("killed")
        await put(blobs, key, content)

    await rig.send(0, 1, 2, 3)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(Blobs, "put", die_at_the_second_manifest)
        await rig.learner()
    async with running(rig.learner()):
        job = await rig.settled()
    assert rig.trained_by_step(job) == [[0, 1], [2, 3]]
    assert (await rig.warnings())[-1] == "Training goes on from m@1, with a fresh optimizer."


async def test_learner_starts_afresh_where_the_job_failed_and_was_resumed_between_two_looks(rig):
    def fail_and_resume(job):
        job.move("failed", "for a moment")
        job.tidied = True
        job.move("queued")

    async with running(rig.learner()) as [learner]:
        await rig.send(0, 1)
        await rig.settled()
        await rig.stage.state.jobs.change(rig.job.id, fail_and_resume)
        await eventually(learner.done)
    assert (await rig.stage.state.jobs.require(rig.job.id)).early_stop is None


async def test_learner_that_never_finishes_a_step_gives_up_and_says_why(rig, monkeypatch):
    async def dies(*_):
        raise RuntimeError("killed")

    monkeypatch.setattr(Checkpoints, "read", dies)
    for _ in range(MOST_STARTS):
        with pytest.raises(RuntimeError, match="killed"):
            await rig.learner()
    await rig.learner()
    assert "without finishing a step" in (await rig.settled()).early_stop.reason


async def test_store_outage_is_reported_and_does_not_count_against_the_job(rig, monkeypatch):
    async def unreadable(*_):
        raise OSError("disk gone from /srv/store")

    await rig.stage.state.jobs.change(rig.job.id, lambda job: setattr(job, "project", "acme"))
    monkeypatch.setattr(Checkpoints, "read", unreadable)
    with pytest.raises(OSError, match="disk gone"):
        await rig.learner()
    assert (await rig.stage.state.jobs.require(rig.job.id)).learner_starts == 0
    assert "disk gone from [hidden]" in (await anext(rig.stage.bus.read(EVENTS, rig.job.id)))[1].message


async def test_commit_whose_reply_is_lost_counts_once(rig, monkeypatch):
    swap = rig.stage.state.jobs.swap

    async def land_but_report_failure(*arguments):
        await swap(*arguments)
        return False

    monkeypatch.setattr(rig.stage.state.jobs, "swap", land_but_report_failure)
    await rig.send(0, 1, 2, 3)
    async with running(rig.learner()):
        job = await rig.settled()
    assert (job.step, job.ledger.trained) == (2, 4)


async def test_nan_gradient_makes_no_version_and_is_counted(rig, monkeypatch):
    monkeypatch.setattr(Trainer, "update", lambda *_: None)
    await rig.send(0, 1)
    async with running(rig.learner()):
        job = await rig.settled()
    assert (job.step, job.ledger.failed) == (0, 2)


async def test_step_written_after_the_job_was_cancelled_and_tidied_is_collected(rig, monkeypatch):
    write = Checkpoints.write

    async def cancel_during_the_second_step(checkpoints, job, *arguments):
        if job.step:
            await collect(
                rig.stage.blobs, await rig.stage.state.jobs.change(job.id, lambda job: job.move("cancelled"))
            )
        return await write(checkpoints, job, *arguments)

    monkeypatch.setattr(Checkpoints, "write", cancel_during_the_second_step)
    await rig.send(0, 1, 2, 3)
    await rig.learner()
    job = await rig.stage.state.jobs.require(rig.job.id)
    names = [
        await rig.stage.blobs.names(f"jobs/job-1/{each}") for each in ("adapters", "batches", "optimizers")
    ]
    assert names == [[job.checkpoint], [job.checkpoint], []]
    assert rig.trained_by_step(job) == [[0, 1]]


@pytest.mark.parametrize(("ending", "updates"), [("failed", 2), ("succeeded", 2), ("cancelled", 1)])
async def test_job_goes_on_after_its_files_were_collected(rig, ending, updates):
    async with rig.until_drained():
        await rig.send(0, 1)
        await rig.settled()
    job = await rig.settled()
    job.move(ending)
    await collect(rig.stage.blobs, job)
    async with rig.until_drained():
        await rig.send(2, 3)
        job = await rig.settled()
    assert rig.updates(job) == updates


async def test_disk_use_is_bounded_over_1000_steps_and_keeps_best_and_promoted(tmp_path):
    blobs = Blobs("memory:///thousand-steps")
    checkpoints, job, train = Checkpoints(blobs, "job-1"), job_record(), TrainSpec()
    job.pinned, job.optimizers = {33}, []
    (state := tmp_path / "state").touch()
    job.evals = [Evaluation(step=0, reward=0, count=1)]
    for job.step in range(1, 1001):
        manifest = Manifest(
            checkpoint=checkpoint_id(job.step, "a"), parent=None, step=job.step, groups={}, metrics={}
        )
        snapshot = TrainerSnapshot({"file": b""}, b"")
        job.versions[job.step] = await checkpoints.write(job, snapshot, Batch(groups=[]), manifest)
        job.versions = {step: job.versions[step] for step in versions_to_keep(job, train) & set(job.versions)}
        job.checkpoint = manifest.checkpoint
        if job.step % 310 == 0:
            await checkpoints.write_optimizer(manifest, state)
            note_optimizer(job, job.checkpoint)
        if job.step % 10 == 0:
            job.evals.append(Evaluation(step=job.step, reward=float(job.step == 200), count=1))
        if job.step % 50 == 0:
            await prune(blobs, job)
    adapters = [int(name[:8]) for name in await blobs.names("jobs/job-1/adapters")]
    assert adapters == [33, 200, *range(900, 1000, 10), *range(995, 1001)]
    counts = [len(await blobs.names(f"jobs/job-1/{each}")) for each in ("optimizers", "batches", "manifests")]
    assert counts == [2, 200, 203]
