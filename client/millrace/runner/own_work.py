"""A job's tools, environments, rewards and teacher, at work on the user's own machine."""

import asyncio
import contextlib
from dataclasses import replace

from millrace.gateway_client import GatewayClient
from millrace.stack.home import Home
from millrace_judge.checking.check import CheckedRewardSets
from millrace_judge.scoring_context import Pin, ScoringContext, outside_a_job
from millrace_rollout.groups import GroupMaker
from millrace_schemas.codec import Unreadable, from_msgpack, to_msgpack
from millrace_schemas.config.job import JobSpec
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import Assignment, Group, Policy
from millrace_schemas.messages.replies import Sampler
from millrace_services.http.hosted_models import HostedModel
from millrace_services.sampling.endpoint_sampler import EndpointSampler
from millrace_services.user_code.snapshot import Snapshot, code_files, take_snapshot


class OwnWork:
    def __init__(
        self,
        spec: JobSpec,
        gateway: GatewayClient | None,
        snapshot: Snapshot | None = None,
        pin: Pin = outside_a_job,
    ) -> None:
        """`gateway` serves the judges and the teacher that have no `base_url`."""
        self._gateway = gateway
        sources = (snapshot or take_snapshot(spec)).sources
        self._maker = GroupMaker(spec, self._served, sources)
        url, key = (gateway.url, gateway.api_key) if gateway else (None, None)
        scoring = replace(ScoringContext.on_client(url, key), pin=pin)
        self._reward_sets = CheckedRewardSets(spec, replace(scoring, sources=sources))
        self._samplers: dict[str, EndpointSampler] = {}

    async def scored_group(
        self, assignment: Assignment, sampler: Sampler, step: int = 0, policy: Policy | None = None
    ) -> Group:
        group = await self.rolled_out(assignment, sampler, step, policy)
        if self._maker.needs_judging(assignment):
            await self.score(group)
        return group

    async def rolled_out(
        self, assignment: Assignment, sampler: Sampler, step: int = 0, policy: Policy | None = None
    ) -> Group:
        return await self._maker.make(assignment, step, policy, sampler)

    async def score(self, group: Group) -> None:
        await self._reward_sets.score(group)

    async def close(self) -> None:
        await asyncio.gather(
            self._maker.close(),
            self._reward_sets.close(),
            *(each.close() for each in self._samplers.values()),
        )

    def _served(self, model: str) -> Sampler:
        if self._gateway is None:
            raise BadInput(f"{model} has no base_url, so it needs a gateway")
        if model not in self._samplers:
            hosted = HostedModel.at_gateway(model, self._gateway.url, self._gateway.api_key)
            self._samplers[model] = EndpointSampler(hosted)
        return self._samplers[model]


def runner_snapshot(home: Home, job: str, spec: JobSpec, digest: str | None) -> Snapshot:
    """The one kept here if it is the job's, and else the files as they are. The server gets only a digest."""
    name = f"job-files/{job}.code"
    with contextlib.suppress(OSError, Unreadable):
        kept = from_msgpack((home.path / name).read_bytes(), Snapshot)
        if kept.digest(spec) == digest and all(str(each) in kept.sources for each in code_files(spec)):
            return kept
    snapshot = take_snapshot(spec)
    if digest in (None, snapshot.digest(spec)):
        home.write_private(name, to_msgpack(snapshot))
    return snapshot
