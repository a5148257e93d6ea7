"""A job whose checkpoint is damaged goes back to its last whole one."""

import errno
import shutil

import pytest
import safetensors.torch

from millrace_learner.loop.fallback import go_back
from millrace_schemas.codec import from_json, to_json
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import Unavailable
from millrace_schemas.messages.groups import Policy
from millrace_schemas.records.evaluations import Evaluation
from millrace_schemas.records.stored import Manifest
from millrace_services.broker.bus import SCORED
from millrace_services.storage.blobs import Blobs
from millrace_services.storage.checksums import add_missing_checksums, damage_in
from tests.damage import delete, truncate, zero
from tests.learner.test_job_run import rig  # noqa: F401
from tests.pipeline import eventually, job_record, scored_group

OPTIMIZER, ADAPTER = "optimizers/{}", "adapters/{}/adapter_model.safetensors"


@pytest.fixture
async def trained(rig):  # noqa: F811
    """At step 2, with the optimizer state of both steps, and groups 4 and 5 still out."""
    for groups in ((0, 1), (2, 3)):
        async with rig.until_drained():
            await rig.send(*groups)
            await rig.settled()
    rig.job = await rig.settled()
    rig.file = lambda pattern, name=rig.job.checkpoint: rig.store / "jobs/job-1" / pattern.format(name)
    return rig


async def take_a_step(trained):
    """Gives the job after it, and the updates that AdamW has counted."""
    jobs = trained.stage.state.jobs

    async def loaded():
        return (await jobs.require("job-1")).plan

    await jobs.change("job-1", lambda job: job.plan.clear())
    async with trained.until_drained():
        await eventually(loaded)
        job = await jobs.change("job-1", lambda job: job.ledger.issue_up_to(8))
        for index in (6, 7):
            group = scored_group(index, [0, 1], job, job.step)
            await trained.stage.bus.send(SCORED, group.ticket, group)
        job = await trained.settled()
    return job, trained.updates(job)


@pytest.mark.parametrize("pattern", [ADAPTER, "manifests/{}"])
async def test_job_goes_back_to_its_last_whole_checkpoint_and_says_so(trained, pattern):
    before = trained.job
    zero(trained.file(pattern))
    assert await damage_in(trained.stage.blobs, before)
    job, updates = await take_a_step(trained)
    assert (job.step, updates) == (4, 2)
    assert [job.versions[step] for step in (1, 2, 3)] == [before.versions[step] for step in (1, 2, 1)]
    assert (job.ledger.trained, job.ledger.cancelled, job.ledger.pending) == (6, 2, set())
    said = (await trained.warnings())[-1]
    assert pattern.format(before.checkpoint) in said and "last whole version, m@1, as m@3" in said


@pytest.mark.parametrize("spoil", [truncate, delete])
async def test_damaged_optimizer_state_gives_way_to_the_one_before_and_costs_no_step(trained, spoil):
    spoil(trained.file(OPTIMIZER))
    assert await damage_in(trained.stage.blobs, trained.job)
    job, updates = await take_a_step(trained)
    assert (job.step, updates, job.ledger.cancelled) == (3, 2, 0)
    damage, remedy = await trained.warnings()
    assert OPTIMIZER.format(trained.job.checkpoint) in damage
    assert "goes on from m@2, with the optimizer state of step 1" in remedy


async def test_optimizer_starts_afresh_only_with_a_warning_and_where_none_is_whole(trained):
    for file in trained.file("optimizers").iterdir():
        zero(file)
    job, updates = await take_a_step(trained)
    assert (job.step, updates) == (3, 1)
    assert "goes on from m@2, with a fresh optimizer" in (await trained.warnings())[-1]


async def test_outage_or_unmounted_store_is_not_damage(trained, monkeypatch):
    async def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Blobs, "get", failing)
        await trained.learner()
    shutil.move(trained.store, away := trained.store.with_name("away"))
    with pytest.raises(Unavailable, match="mounted"):
        await trained.learner()
    shutil.copytree(away, trained.store, dirs_exist_ok=True)
    job, updates = await take_a_step(trained)
    assert (job.step, updates, job.damaged) == (3, 3, {})


async def test_job_that_has_lost_its_whole_folder_goes_back_to_its_start_and_says_so(trained):
    shutil.rmtree(trained.store / "jobs")
    job, updates = await take_a_step(trained)
    assert (job.step, updates, list(job.damaged)) == (4, 1, [2, 1])
    assert "last whole version, m@0, as m@3" in (await trained.warnings())[-1]


async def test_files_without_checksums_open_and_get_them_unless_they_are_cut_short(trained):
    manifest = from_json(trained.file("manifests/{}").read_bytes(), Manifest)
    manifest.checksums = {}
    trained.file("manifests/{}").write_bytes(to_json(manifest))
    assert await damage_in(trained.stage.blobs, trained.job) == []
    truncate(trained.file(OPTIMIZER))
    [found] = await damage_in(trained.stage.blobs, trained.job)
    assert found.endswith("is cut short or garbled")
    await add_missing_checksums(trained.stage.blobs, trained.job)
    zero(trained.file(ADAPTER))
    adapter, optimizer = await damage_in(trained.stage.blobs, trained.job)
    assert adapter.endswith("differs from its checksum") and optimizer == found


def test_damaged_version_is_neither_evaluated_nor_best():
    job = job_record()
    job.step, job.versions = 8, {step: Policy("base", str(step)) for step in (0, 4, 6, 8)}
    rewards = {0: 0.1, 2: 0.8, 4: 0.5, 6: 0.9}  # the second best was not kept
    job.evals = [Evaluation(step=step, reward=reward, count=1) for step, reward in rewards.items()]
    job.damaged = {6: "zeroed", 8: "zeroed"}
    assert (job.best_step, job.evals_due(2)) == (4, [])


def test_going_back_in_a_warm_up_stays_within_the_reserved_version_numbers():
    job, train = job_record(steps=5), TrainSpec(steps=5, warmup=3)
    job.phase, job.step, job.warmup_steps, job.warmup_planned = "warmup", 2, 2, 3
    go_back(job, 0, train)
    assert (job.phase, job.step, job.warmup_steps, job.last_step) == ("rl", 3, 3, 8)


async def test_store_that_is_away_while_a_checkpoint_is_loaded_does_not_fail_the_job(trained, monkeypatch):
    outages = [FileNotFoundError("No such file or directory")]  # as safetensors reports any such error

    def open_unless_away(*arguments):
        if outages:
            raise outages.pop()
        return safetensors.safe_open(*arguments)

    monkeypatch.setattr("millrace_learner.training.trainer.safe_open", open_unless_away)
    job, updates = await take_a_step(trained)
    assert (outages, job.early_stop, job.step, updates) == ([], None, 3, 3)
