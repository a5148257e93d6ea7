"""Which versions a job keeps, and deleting the checkpoint files that its record no longer needs."""

from posixpath import basename, dirname

from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.job import MOVES, Job
from millrace_services.storage.blobs import Blobs
from millrace_services.storage.layout import JobFiles, checkpoint_step

# A broker can lose its last writes, which makes an earlier checkpoint the current one again.
RESUMABLE_STEPS = 3
OPTIMIZERS_KEPT = 2
BATCHES_KEPT = 200
EVALUATED_KEPT = {"lora": 10, "full": 2}


def is_full(job: Job) -> bool:
    return bool(job.spec["train"]["method"] == "full")


def versions_folder(job: Job) -> str:
    files = JobFiles(job.id)
    return files.weights if is_full(job) else files.adapters


def saved_optimizers(job: Job) -> list[str]:
    """The checkpoints whose optimizer state the job can go on with, oldest first."""
    if job.status == "cancelled" or not job.checkpoint:
        return []
    if job.optimizers is None:
        return [] if job.status == "succeeded" else [job.checkpoint]
    last = checkpoint_step(job.checkpoint) or 0
    usable = [name for name in job.optimizers if job.rewound_at < (checkpoint_step(name) or 0) <= last]
    return usable[-1:] if job.status == "succeeded" else usable


def note_optimizer(job: Job, checkpoint: str) -> None:
    earlier = [name for name in saved_optimizers(job) if name != checkpoint]
    job.optimizers = [*earlier, checkpoint][-OPTIMIZERS_KEPT:]


def versions_to_keep(job: Job, train: TrainSpec) -> set[int]:
    recent = range(job.step - max(train.max_staleness + 1, RESUMABLE_STEPS), job.step + 1)
    evaluated = [each.step for each in job.evals[-EVALUATED_KEPT[train.method] :]]
    candidates = [*job.on_hold, *([job.trial.step] if job.trial else []), *job.evals_due(train.eval_every)]
    # What a job succeeded with may be in use by its number, so an extension keeps it.
    return {0, job.best_step or 0, *recent, *evaluated, *job.pinned, *candidates, *job.extended_at}


async def prune(blobs: Blobs, job: Job) -> None:
    """Never touches a step past the job's own, so even a fenced-out learner does no harm."""
    files, versions = JobFiles(job.id), versions_folder(job)
    kept = {policy.served_name for policy in job.versions.values()}
    for name, step in await _checkpoints(blobs, versions):
        if step > job.step or f"{versions}/{name}" in kept:
            continue
        if step in job.versions:  # written, but never committed
            for folder in (files.optimizers, files.batches, files.manifests):
                await blobs.delete(f"{folder}/{name}")
        await blobs.delete(f"{versions}/{name}")
    # A later state that the record does not name may be about to be named.
    oldest = next(filter(None, map(checkpoint_step, saved_optimizers(job))), job.rewound_at)
    checksummed = set(map(basename, kept))
    for name, step in await _checkpoints(blobs, files.optimizers):
        if step < oldest:
            await blobs.delete(f"{files.optimizers}/{name}")
        else:
            checksummed.add(name)
    for folder, needed in ((files.batches, set()), (files.manifests, checksummed)):
        for name, step in await _checkpoints(blobs, folder):
            if step <= job.step - BATCHES_KEPT and name not in needed:
                await blobs.delete(f"{folder}/{name}")


async def collect(blobs: Blobs, job: Job) -> None:
    """Once a job has ended. Unless it can be resumed, any unfinished step goes too."""
    if not job.ended:
        return
    await prune(blobs, job)  # its learner may have died before it could
    if MOVES[job.status]:
        return
    files = JobFiles(job.id)
    if job.status == "cancelled" or job.optimizers is None:  # its record names no state, and never will
        await blobs.delete(files.optimizers)
    await blobs.delete(files.random_adapters)
    await blobs.delete(dirname(files.picks("any")))
    for folder in (versions_folder(job), files.optimizers, files.batches, files.manifests):
        for name, step in await _checkpoints(blobs, folder):
            # Beyond the last step lies only the work of an extension that this record is too old to show.
            if step > job.step and not (job.status == "succeeded" and step > job.last_step):
                await blobs.delete(f"{folder}/{name}")


async def _checkpoints(blobs: Blobs, folder: str) -> list[tuple[str, int]]:
    names = await blobs.names(folder)
    return [(name, step) for name in names if (step := checkpoint_step(name)) is not None]
