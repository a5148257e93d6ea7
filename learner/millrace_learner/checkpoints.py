"""Checkpoints in the blob store: writing one, reading the current one, and dropping the old."""

import asyncio
from typing import NamedTuple

from millrace_schemas.codec import to_json, to_msgpack
from millrace_schemas.job import Job
from millrace_schemas.job_spec import TrainSpec
from millrace_schemas.messages import Policy
from millrace_schemas.records import Batch, Manifest
from millrace_services.blobs import Blobs
from millrace_services.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, JobFiles, checkpoint_step

# A broker can lose its last writes, which makes an earlier checkpoint the current one again.
RESUMABLE_STEPS = 3
BATCHES_KEPT = 200
EVALUATED_KEPT = 10


class Snapshot(NamedTuple):
    config: bytes
    weights: bytes
    optimizer: bytes | None


def versions_to_keep(job: Job, train: TrainSpec) -> set[int]:
    recent = range(job.step - max(train.max_staleness + 1, RESUMABLE_STEPS), job.step + 1)
    evaluated = [each.step for each in job.evals[-EVALUATED_KEPT:]]
    return {0, job.best_step or 0, *recent, *evaluated, *job.pinned, *job.evals_due(train.eval_every)}


class Checkpoints:
    def __init__(self, blobs: Blobs, job: str) -> None:
        self._blobs, self._files = blobs, JobFiles(job)

    async def read(self, job: Job) -> Snapshot | None:
        """Where the job stands. None at the start of a job on a plain base model."""
        adapter = job.versions[job.step].adapter
        if adapter is None:
            return None
        return Snapshot(
            await self._blobs.get(f"{adapter}/{ADAPTER_CONFIG}"),
            await self._blobs.get(f"{adapter}/{ADAPTER_WEIGHTS}"),
            await self._blobs.get(f"{self._files.optimizers}/{job.checkpoint}") if job.checkpoint else None,
        )

    async def write(self, job: Job, snapshot: Snapshot, batch: Batch, manifest: Manifest) -> Policy:
        """Gives the new version. Nothing here counts until the job's record names the checkpoint."""
        name, files = manifest.checkpoint, self._files
        adapter = f"{files.adapters}/{name}"
        await self._blobs.put(
            f"{adapter}/{ADAPTER_CONFIG}", snapshot.config
        )  # first: `prune` finds strays by it
        await asyncio.gather(
            self._blobs.put(f"{adapter}/{ADAPTER_WEIGHTS}", snapshot.weights),
            self._blobs.put(f"{files.optimizers}/{name}", snapshot.optimizer or b""),
            self._blobs.put(f"{files.batches}/{name}", to_msgpack(batch)),
        )
        await self._blobs.put(f"{files.manifests}/{name}", to_json(manifest))
        return Policy(job.versions[0].base_model, adapter)

    async def prune(self, job: Job) -> None:
        """Never touches a step past the job's own, so even a fenced-out learner does no harm."""
        files = self._files
        kept = {policy.adapter for policy in job.versions.values()}
        for name in await self._up_to(files.adapters, job.step):
            if f"{files.adapters}/{name}" in kept:
                continue
            if checkpoint_step(name) in job.versions:  # written, but never committed
                for folder in (files.optimizers, files.batches, files.manifests):
                    await self._blobs.delete(f"{folder}/{name}")
            await self._blobs.delete(f"{files.adapters}/{name}")
        for folder, steps in ((files.optimizers, RESUMABLE_STEPS), (files.batches, BATCHES_KEPT)):
            for name in await self._up_to(folder, job.step - steps):
                await self._blobs.delete(f"{folder}/{name}")

    async def _up_to(self, folder: str, step: int) -> list[str]:
        names = await self._blobs.names(folder)
        return [name for name in names if (own := checkpoint_step(name)) is not None and own <= step]
