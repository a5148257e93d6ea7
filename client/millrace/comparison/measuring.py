"""Running the tasks on each model in turn, with a clock."""

import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from millrace.comparison.candidates import ComparedModel
from millrace.gateway_client import GatewayClient
from millrace.runner.own_work import OwnWork
from millrace_rollout.plan import Plan
from millrace_schemas.config.job import JobSpec
from millrace_schemas.errors import Unavailable
from millrace_schemas.messages.groups import Assignment, Group, Task, Ticket
from millrace_schemas.messages.replies import Sampler
from millrace_services.http.endpoint_keys import key_in
from millrace_services.http.hosted_models import HostedModel
from millrace_services.process.waiting import all_of
from millrace_services.sampling.endpoint_sampler import EndpointSampler

OUTAGES_TO_GIVE_UP = 8  # in a row; each has had its own retries

Progress = Callable[[str, int], object]
"""Is told what is being done, and for how many tasks it is done."""


@dataclass
class Measured:
    """One model's trajectory at one task."""

    group: Group
    seconds: float | None = None  # none if it failed before it could be scored


def choose_tasks(tasks: Sequence[Task], limit: int | None) -> list[Task]:
    """The same sample each time, from every environment. A file's first rows may all be of one kind."""
    places: dict[str, list[int]] = {}
    for place in random.Random(0).sample(range(len(tasks)), len(tasks)):
        places.setdefault(tasks[place].environment, []).append(place)
    by_turns = (place for place in chain(*zip_longest(*places.values())) if place is not None)
    return [tasks[place] for place in sorted(islice(by_turns, limit))]


async def measure(
    spec: JobSpec,
    tasks: list[Task],
    candidates: Sequence[ComparedModel],
    gateway: GatewayClient | None,
    concurrency: int,
    progress: Progress,
) -> list[list[Measured]]:
    """For each candidate, its trajectories in the order of `tasks`."""
    hello = Plan.greedy(spec.train.max_tokens).prompt([{"role": "user", "content": "Reply with OK."}], [])
    async with contextlib.AsyncExitStack() as stack:
        samplers = {}
        for candidate in candidates:  # a wrong name or key shows now, not after the other models have run
            progress(f"reaching {candidate.label}", 0)
            sampler = samplers[candidate.label] = _sampler(candidate, gateway)
            stack.push_async_callback(sampler.close)
            await sampler.reply(hello)
        work = OwnWork(spec, gateway)
        stack.push_async_callback(work.close)
        return [
            await _Run(label, each, work, concurrency, progress).on(tasks) for label, each in samplers.items()
        ]


@dataclass
class _Run:
    label: str
    sampler: Sampler
    work: OwnWork
    concurrency: int
    progress: Progress

    async def on(self, tasks: list[Task]) -> list[Measured]:
        # Loading weights and starting tools are no part of a model's latency.
        one_of_each = list({task.environment: task for task in tasks}.values())
        await self._for_each(_blank(one_of_each), self._measure, "warming up")
        results = _blank(tasks)
        await self._for_each(results, self._measure, "running")
        # Only now, since a judge or a reward may share the model's hardware.
        await self._for_each([each for each in results if not each.group.cause], self._score, "scoring")
        return results

    async def _measure(self, measured: Measured) -> None:
        assignment = Assignment(ticket=measured.group.ticket, task=measured.group.task)
        started = time.perf_counter()
        measured.group = await self.work.rolled_out(assignment, self.sampler)
        if not measured.group.cause:
            measured.seconds = time.perf_counter() - started

    async def _score(self, measured: Measured) -> None:
        await self.work.score(measured.group)

    async def _for_each(
        self, results: list[Measured], act: Callable[[Measured], Awaitable[None]], verb: str
    ) -> None:
        waiting, done = iter(results), 0
        outages: list[str] = []

        async def work_through() -> None:
            nonlocal done
            for measured in waiting:
                if len(outages) >= OUTAGES_TO_GIVE_UP:
                    measured.group.error = outages[-1]
                    continue
                try:
                    await act(measured)
                    outages.clear()
                except Unavailable as error:
                    measured.group.error = str(error)
                    outages.append(str(error))
                done += 1
                self.progress(f"{verb} {self.label}", done)

        self.progress(f"{verb} {self.label}", 0)
        await all_of(work_through() for _ in range(self.concurrency))


def _blank(tasks: list[Task]) -> list[Measured]:
    return [Measured(Group(ticket=Ticket("eval", n, eval_step=0), task=task)) for n, task in enumerate(tasks)]


def _sampler(candidate: ComparedModel, gateway: GatewayClient | None) -> EndpointSampler:
    if candidate.base_url:
        key = key_in(candidate.api_key_env) if candidate.api_key_env else None
        return EndpointSampler(HostedModel(candidate.model, candidate.base_url, key))
    assert gateway
    return EndpointSampler(HostedModel.at_gateway(candidate.model, gateway.url, gateway.api_key))
