"""Keeps one job moving: issues its groups, evaluates it, replaces what was lost, and ends it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

import msgspec
import structlog

from millrace_gateway import pacing
from millrace_gateway.evaluation import EvaluationRun
from millrace_gateway.jobs import status_event
from millrace_gateway.mixing import Mixer
from millrace_gateway.posted import send_posted
from millrace_gateway.registry import Registry, Version
from millrace_gateway.task_sets import TaskSet
from millrace_gateway.whereabouts import Whereabouts
from millrace_schemas.errors import NotFound
from millrace_schemas.job import Job, Status
from millrace_schemas.job_spec import JobSpec
from millrace_schemas.messages import Assignment, Event, Group, Ticket
from millrace_services.bus import EVALUATED, QUEUES, RUNNER_TASKS, TASKS, WEIGHTS, result_lane
from millrace_services.layout import JobFiles
from millrace_services.stage import Stage
from millrace_services.waiting import first_of, happened
from millrace_services.worker import Worker, forget_job

log = structlog.get_logger()
SWEEP_SECONDS = 2.0
REISSUES = 5


def needs_a_scheduler(job: Job) -> bool:
    return job.active or (job.ended and not job.tidied)


class Scheduler:
    def __init__(self, stage: Stage, job: Job) -> None:
        self._stage, self._job = stage, job
        spec = JobSpec.model_validate(job.spec)
        self._train, self._weights = spec.train, {each.name: each.weight for each in spec.mix}
        self._wake = asyncio.Event()
        self._evaluation: EvaluationRun | None = None
        self._reissued: Counter[tuple[Ticket, bool]] = Counter()
        self._progress: object = None

    async def run(self) -> None:
        if self._job.active:
            hints = await self._stage.state.jobs.on_write(self._wake.set, self._job.id)
            results = Worker(self._stage.bus, EVALUATED, self._receive, self._drop, 64, self._job.id)
            try:
                await first_of(self._drive(), results.run())
            except NotFound as error:
                await self._end("failed", f"{error}; is MILLRACE_STORE the store that the job began with?")
            finally:
                await hints.unsubscribe()
        if self._job.ended:
            await self._tidy()

    async def _drive(self) -> None:
        self._sets = {id: await TaskSet.open(self._stage.blobs, id) for id in self._job.task_sets}
        self._mixers = {
            id: Mixer(tasks.by_environment, self._weights, self._train.seed)
            for id, tasks in self._sets.items()
        }
        sweep_at = 0.0
        while True:
            self._wake.clear()
            await self._refresh()
            if self._job.status == "queued":
                await self._change(lambda job: job.move("running"))
                await self._emit(status_event(self._job))
            if not self._job.active:
                return
            await self._issue()
            await self._evaluate()
            await self._end_if_due()
            if time.monotonic() >= sweep_at:
                await self._sweep()
                sweep_at = time.monotonic() + SWEEP_SECONDS
            await happened(self._wake, SWEEP_SECONDS)

    async def _issue(self) -> None:
        """Counted before it is sent: a crash in between leaves a gap that the sweep fills."""
        issued, wanted = self._job.ledger.issued, pacing.groups_to_have_issued(self._job, self._train)
        if wanted > issued:
            await self._change(lambda job: job.ledger.issue_up_to(wanted))
            await self._send([Ticket(self._job.id, index) for index in range(issued, wanted)])

    async def _evaluate(self) -> None:
        if (step := pacing.next_eval_step(self._job, self._train)) is None:
            return
        if not self._evaluation or self._evaluation.step != step:
            self._evaluation = EvaluationRun(
                self._job.id, step, len(self._sets[self._job.eval_tasks]), self._weights
            )
        run = self._evaluation
        await self._send(run.issue())
        if cause := run.failure():
            await self._end("failed", f"in the evaluation at step {step}, {cause}")
        elif run.complete:
            await self._change(run.record)
            await self._emit(run.event())
            self._wake.set()

    async def _end_if_due(self) -> None:
        job, stop = self._job, self._job.early_stop
        if not job.active or not job.training_is_over:
            return
        if stop and stop.failed:
            await self._end("failed", stop.reason)
        elif pacing.next_eval_step(job, self._train) is not None:
            return
        elif stop and job.best_step == 0:
            await self._end("failed", stop.reason)
        else:
            # A version that is already promoted was measured on other tasks, so only a person replaces it.
            if step := pacing.clearly_better_step(job):
                await Registry(self._stage).promote(Version(job, step), only_if_first=True)
            await self._end("succeeded")

    async def _sweep(self) -> None:
        """Issues again whatever is neither in the broker nor settled, and says what holds the job up."""
        found = await Whereabouts.look(self._stage, self._job.id)
        await self._refresh()
        job, run = self._job, self._evaluation
        if not job.active:
            return
        training = not job.training_is_over
        awaited = [Ticket(job.id, index) for index in sorted(job.ledger.pending) if training]
        if lost := [ticket for ticket in awaited + (run.awaited if run else []) if not found.holds(ticket)]:
            log.info("issuing again", job=job.id, groups=len(lost))
            if job.source == "sdk":
                await send_posted(self._stage, job, {ticket.index for ticket in lost})
            else:
                self._reissued.update((ticket, job.imitating) for ticket in lost)
                await self._send(lost)
        progress = (job.ledger.issued - len(job.ledger.pending), len(job.evals), run and run.received)
        waiting_for = found.waiting_for(job, training) if progress == self._progress else None
        self._progress = progress

        def note(job: Job) -> None:
            job.waiting_for, job.unattended = waiting_for, found.lacks_runners(job)

        await self._change(note)

    async def _send(self, tickets: list[Ticket]) -> None:
        job, bus = self._job, self._stage.bus

        async def send(ticket: Ticket) -> None:
            assignment = await self._assignment(ticket)
            if self._reissued[ticket, job.imitating] > REISSUES:
                lost = Group.failed(assignment, "it was lost again and again; see the stages' logs")
                await bus.send(result_lane(ticket), ticket, lost)
            else:
                await bus.send(RUNNER_TASKS if job.source == "runner" else TASKS, ticket, assignment)

        await asyncio.gather(*map(send, tickets))

    async def _assignment(self, ticket: Ticket) -> Assignment:
        job = self._job
        if ticket.eval_step is not None:
            return Assignment(ticket=ticket, task=await self._sets[job.eval_tasks].get(ticket.index))
        id = (job.imitating and job.demonstrations) or job.train_tasks
        task = await self._sets[id].get(self._mixers[id].task_number(ticket.index))
        return Assignment(ticket=ticket, task=task, demonstration=job.imitating)

    async def _receive(self, group: Group) -> None:
        if self._evaluation:
            self._evaluation.receive(group)
            self._wake.set()

    async def _drop(self, group: Group, cause: str) -> None:
        await self._receive(msgspec.structs.replace(group, error=cause))

    async def _end(self, status: Status, error: str | None = None) -> None:
        def end(job: Job) -> None:
            job.move("running")  # it may have been paused and resumed a moment ago
            job.move(status, error)

        await self._change(end)
        self._wake.set()

    async def _tidy(self) -> None:
        for lane in QUEUES:
            await forget_job(self._stage.bus, lane, self._job.id)
        await self._stage.blobs.delete(JobFiles(self._job.id).messages)
        await self._stage.bus.purge(WEIGHTS, self._job.id)
        await self._emit(status_event(self._job))
        await self._stage.state.jobs.change(self._job.id, lambda job: setattr(job, "tidied", True))

    async def _refresh(self) -> None:
        self._job = await self._stage.state.jobs.require(self._job.id)

    async def _change(self, edit: Callable[[Job], object]) -> None:
        """Reads the job afresh, and edits it unless it was paused or ended meanwhile."""
        self._job = await self._stage.state.jobs.change(self._job.id, lambda job: job.active and edit(job))

    async def _emit(self, event: Event) -> None:
        await self._stage.bus.emit(self._job.id, event)
