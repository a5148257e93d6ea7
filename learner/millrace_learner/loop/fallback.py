"""Where a job resumes: from its newest sound weights, with its newest sound optimizer state.

A version may have been served or promoted, so a learner never goes back for want of optimizer state.
"""

import contextlib
from functools import partial
from posixpath import split

from millrace_learner.checkpoint.checkpoints import Checkpoints, Start
from millrace_learner.loop.held_job import Fenced, HeldJob
from millrace_learner.steps.warmup import after_warmup_step
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.job import Job
from millrace_services.runtime.damage import verify_policy
from millrace_services.runtime.stage import Stage
from millrace_services.storage.checksums import Damaged
from millrace_services.storage.layout import checkpoint_step
from millrace_services.storage.retention import saved_optimizers, versions_folder


async def read_start(held: HeldJob, train: TrainSpec) -> tuple[Start, int]:
    """Also gives the step of its optimizer state, or 0. Raises Damaged where no weights will do."""
    checkpoints = Checkpoints(held.stage.blobs, held.job.id)
    start, checkpoint = await _read_weights(held, checkpoints, train), None
    for name in reversed(saved_optimizers(held.job)):
        try:
            start, checkpoint = await checkpoints.with_optimizer(start, name), name
            break
        except Damaged as damage:
            await held.warn(f"The optimizer state of step {checkpoint_step(name)} is damaged: {damage}.")
            await held.change(partial(_drop_optimizer, name))
    job, step = held.job, checkpoint_step(checkpoint or "") or 0
    if checkpoint != job.checkpoint:
        state = f"the optimizer state of step {step}, the last that is whole" if step else "a fresh optimizer"
        await held.warn(f"Training goes on from {job.version_name(job.step)}, with {state}.")
    return start, step


def go_back(job: Job, step: int, train: TrainSpec) -> None:
    """It is a step of its own, so that no version number comes to mean other weights."""
    if step == job.step:
        return
    folder, checkpoint = split(job.versions[step].served_name)
    job.optimizers = saved_optimizers(job)
    job.checkpoint = checkpoint if folder == versions_folder(job) else None
    job.optimizers = saved_optimizers(job)  # again, without those of the steps that are given up
    if job.phase in ("probe", "warmup"):
        turning = after_warmup_step(job, train)
        job.warmup_steps += 1
        if turning:
            job.phase, job.warmup_planned = turning.phase, job.warmup_steps
    job.step += 1
    job.versions[job.step] = job.versions[step]
    job.ledger.cancel_pending()  # they were sampled from the steps that are given up


async def _read_weights(held: HeldJob, checkpoints: Checkpoints, train: TrainSpec) -> Start:
    def fall_back(step: int, job: Job) -> None:
        if job.step != held.job.step or step not in job.versions:
            raise Fenced
        go_back(job, step, train)

    while True:
        job = held.job
        try:
            start = await checkpoints.read(job)
        except Damaged as damage:
            step = await _newest_sound(held.stage, job)
            again = f", as {job.version_name(job.step + 1)}" if step != job.step else ""
            # Said first: a learner that dies in between says it twice, and never not at all.
            await held.warn(
                f"The checkpoint of step {job.step} is damaged: {damage}. "
                f"Training goes back to its last whole version, {job.version_name(step)}{again}."
            )
            await held.change(partial(fall_back, step))
        else:
            if job.step in job.damaged:  # its files were put back
                await held.change(lambda job: job.damaged.pop(held.job.step, None))
            return start


async def _newest_sound(stage: Stage, job: Job) -> int:
    if job.needs_reference:
        await verify_policy(stage, job.versions[0])
    for step in sorted(job.versions, reverse=True):
        if step >= max(1, job.rewound_at):  # what came before a rewind was rolled back
            with contextlib.suppress(Damaged):
                await verify_policy(stage, job.versions[step])
                return step
    await verify_policy(stage, job.versions[0])
    return 0


def _drop_optimizer(checkpoint: str, job: Job) -> None:
    job.optimizers = [name for name in saved_optimizers(job) if name != checkpoint]
