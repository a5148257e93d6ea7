"""Preference pairs for `judge fit`, from the verdicts of a job file's rewards."""

import asyncio
import contextlib
from collections.abc import Iterable

from msgspec.structs import replace

from millrace.comparison.judges import for_sampling
from millrace.gateway_client import GatewayClient
from millrace.runner.own_work import OwnWork
from millrace_schemas.config.job import JobSpec
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import Assignment, Group, Task, Ticket, nearly_all_failed
from millrace_services.http.hosted_models import HostedModel
from millrace_services.process.waiting import all_of
from millrace_services.rewards.advantages import is_tied, standings
from millrace_services.rewards.judge_evidence import AT_ONCE
from millrace_services.sampling.endpoint_sampler import EndpointSampler


async def pairs_from_verdicts(
    spec: JobSpec, tasks: Iterable[Task], model: str, gateway: GatewayClient
) -> list[Task]:
    """The best and the worst of each group of `model`'s replies. A group that ties gives no pair."""
    slots = asyncio.Semaphore(AT_ONCE)
    async with contextlib.AsyncExitStack() as stack:
        work = OwnWork(for_sampling(spec), gateway)
        stack.push_async_callback(work.close)
        sampler = EndpointSampler(HostedModel.at_gateway(model, gateway.url, gateway.api_key))
        stack.push_async_callback(sampler.close)

        async def scored(number: int, task: Task) -> Group:
            async with slots:
                return await work.scored_group(Assignment(ticket=Ticket("fit", number), task=task), sampler)

        groups = await all_of(scored(number, task) for number, task in enumerate(tasks))
    if cause := nearly_all_failed(groups):
        raise BadInput(f"the rewards gave no verdicts: {cause}")
    pairs = []
    for group in groups:
        # As in training, where a reply with no answer never beats one that has an answer.
        placed = zip(standings(group), group.trajectories, strict=True)
        ranked = sorted(
            ((standing, each.messages) for standing, each in placed if standing is not None),
            key=lambda each: each[0],
        )
        if ranked and not is_tied([reward for reward, _ in ranked]):
            pairs.append(replace(group.task, chosen=ranked[-1][1], rejected=ranked[0][1]))
    if not pairs:
        raise BadInput(
            f"every group of {model}'s replies tied; add rows, or name another with --replies-from"
        )
    return pairs
