"""The judge worker: a group in, a scored group out."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from millrace_judge.panel import Panel
from millrace_judge.venue import Venue
from millrace_schemas.errors import Unavailable
from millrace_schemas.job_spec import JobSpec
from millrace_schemas.messages import Group
from millrace_services.bus import GROUPS, result_lane
from millrace_services.stage import Stage
from millrace_services.waiting import cancel_all, first_of

SWEEP_SECONDS = 2


@dataclass
class _OpenJob:
    panels: dict[str, Panel]  # by environment
    resumes: int
    scoring: set[asyncio.Task[None]] = field(default_factory=set)


class JudgeWorker:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._venue = Venue.on_server(stage)
        self._jobs: dict[str, _OpenJob] = {}

    async def handle(self, group: Group) -> None:
        job = await self._stage.state.jobs.get(group.ticket.job)
        if job is None or not job.active:
            return  # the scheduler issues it again if the job is resumed
        if job.id in self._jobs and self._jobs[job.id].resumes < job.resumes:
            await self._forget(job.id)  # its reward may have been mended meanwhile
        if job.id not in self._jobs:
            mix = JobSpec.model_validate(job.spec).mix
            panels = {each.name: Panel(each.rewards, self._venue) for each in mix}
            self._jobs[job.id] = _OpenJob(panels, job.resumes)
        open_job = self._jobs[job.id]
        if (panel := open_job.panels.get(group.task.environment)) is None:
            await self.give_up(group, f'the job has no environment called "{group.task.environment}"')
            return
        scoring = asyncio.create_task(panel.score(group))
        open_job.scoring.add(scoring)
        try:
            await asyncio.wait([scoring])
        finally:
            open_job.scoring.discard(scoring)
            await cancel_all([scoring])
        if not scoring.cancelled():  # by the sweep: the job has stopped
            scoring.result()
            await self._send(group)

    async def give_up(self, group: Group, cause: str) -> None:
        group.error = cause
        await self._send(group)

    async def sweep(self) -> None:
        """Stops spending a judge's tokens, and keeping processes, for jobs that are paused or have ended."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for job_id in list(self._jobs):
                with contextlib.suppress(Unavailable):
                    job = await self._stage.state.jobs.get(job_id)
                    if job is None or not job.active:
                        await self._forget(job_id)

    async def close(self) -> None:
        for job_id in list(self._jobs):
            await self._forget(job_id)

    async def _forget(self, job_id: str) -> None:
        if open_job := self._jobs.pop(job_id, None):
            await cancel_all(open_job.scoring)
            await asyncio.gather(*(panel.close() for panel in open_job.panels.values()))

    async def _send(self, group: Group) -> None:
        job = await self._stage.state.jobs.get(group.ticket.job)
        if job and not job.ended:  # or nobody would ever take it from the queue
            await self._stage.bus.send(result_lane(group.ticket), group.ticket, group)


async def serve(stage: Stage) -> None:
    worker = JudgeWorker(stage)
    try:
        await first_of(stage.work(GROUPS, worker.handle, worker.give_up), worker.sweep())
    finally:
        await worker.close()
