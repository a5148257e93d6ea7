"""Frees what a project stores once nothing refers to it, and has names leave their damaged versions."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from functools import partial

import structlog

from millrace_gateway.records.jobs.task_sets import free_unused
from millrace_gateway.records.models.decision_log import read_decisions
from millrace_gateway.records.models.fallback import fall_back
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError, describe
from millrace_schemas.records.job import MOVES, Job
from millrace_schemas.records.stored import ModelRecord
from millrace_services.process.waiting import first_of
from millrace_services.runtime.stage import Stage
from millrace_services.storage.checksums import add_missing_checksums
from millrace_services.storage.layout import JobFiles
from millrace_services.storage.retention import collect, prune, versions_to_keep

log = structlog.get_logger()
LOOK_SECONDS, SWEEP_SECONDS = 15, 3600
STRAY_SECONDS = 2 * 3600  # longer than any write may take


class Upkeep:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._blobs = stage, stage.blobs
        self._jobs, self._models = stage.state.jobs, stage.state.models
        self._strays: dict[str, float] = {}  # since when
        self._checksummed: set[str] = set()  # jobs

    async def run(self) -> None:
        await first_of(self._watch_for_damage(), self._sweep_hourly())

    async def _watch_for_damage(self) -> None:
        while True:
            for name in {job.name for job in await self._jobs.all() if job.damaged}:
                await fall_back(self._stage, name)
            await asyncio.sleep(LOOK_SECONDS)

    async def _sweep_hourly(self) -> None:
        while True:
            with _left_for_later():
                await self.sweep(time.time())
            await asyncio.sleep(SWEEP_SECONDS)

    async def sweep(self, now: float) -> None:
        """`now` is from before anything is read, so whatever is pinned or claimed meanwhile stays."""
        models = {model.name: model for model in await self._models.all_or_raise()}
        jobs = await self._jobs.all_or_raise()  # an unreadable one may use anything
        starts = {folder for job in jobs for folder in job.borrowed}
        strays: list[str] = []
        for job in jobs:
            with _left_for_later():
                if (model := models.get(job.name)) and job.id in model.jobs:
                    job = await self._settle_pins(job, model, starts, now)
                await (collect if job.ended else prune)(self._blobs, job)
                strays += await self._strays_of(job)
                if job.id not in self._checksummed:
                    await add_missing_checksums(self._blobs, job)
                    self._checksummed.add(job.id)
        self._strays = {key: self._strays.get(key, now) for key in strays}
        for key in (key for key, since in self._strays.items() if now - since >= STRAY_SECONDS):
            await self._blobs.delete(key)
        await free_unused(self._blobs, _task_sets_in_use(jobs), now)

    async def _settle_pins(self, job: Job, model: ModelRecord, starts: set[str], now: float) -> Job:
        """A pin stands for good once its version has been promoted, and else while something refers to it."""
        promoted = {number - job.first_version for number in model.promotions}
        candidates = [*model.abandoned, *(each.number for each in (model.canary, model.awaiting) if each)]
        unused = {
            step
            for step in job.pinned_until.keys() - promoted
            if job.first_version + step not in candidates
            and not (step in job.versions and job.versions[step].served_name in starts)
        }
        if unused:  # the model's record forgets a version that was rolled back, and its decisions do not
            decisions = await read_decisions(self._stage, model, model.decisions, None)
            names = {each.version for each in decisions if each.action == "promoted"}
            promoted |= {step for step in unused if job.version_name(step) in names}
        return await self._jobs.change(job.id, partial(_release_pins, promoted, unused, now))

    async def _strays_of(self, job: Job) -> list[str]:
        """What a process that was killed left behind: half a file, or one that no message or batch names."""
        files = JobFiles(job.id)
        strays = [f"{files.messages}/{name}" for name in await self._blobs.names(files.messages)]
        if strays:
            batches = {files.batch(each.id, fed=job.kind.continuous) for each in job.posted}
            strays = list(set(strays) - batches - await self._stage.bus.references(job.id))
        for folder in (files.optimizers, files.batches) if MOVES[job.status] else (files.optimizers,):
            strays += [f"{folder}/{name}" for name in await self._blobs.names(folder) if name[0] == "."]
        return strays


@contextlib.contextmanager
def _left_for_later() -> Iterator[None]:
    try:
        yield
    except (MillraceError, OSError) as error:
        log.warning("cannot free unused files just now", error=describe(error))


def _release_pins(promoted: set[int], unused: set[int], now: float, job: Job) -> None:
    pins = {step: until for step, until in job.pinned_until.items() if step not in promoted}
    released = {step for step in unused & pins.keys() if pins[step] <= now}
    job.pinned_until = {step: until for step, until in pins.items() if step not in released}
    if released:
        job.pinned -= released
        for step in released - versions_to_keep(job, TrainSpec.model_validate(job.spec["train"])):
            job.versions.pop(step, None)


def _task_sets_in_use(jobs: list[Job]) -> set[str]:
    """Hooks and triggers run a name's newest job again."""
    newest = {job.name: job for job in sorted(jobs, key=lambda job: job.first_version)}
    using = [job for job in jobs if MOVES[job.status] or newest[job.name] is job]
    return {id for job in using for id in job.task_sets}
