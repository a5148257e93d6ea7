"""The check that a job makes of its judges, run on the user's machine."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from millrace.gateway_client import GatewayClient
from millrace.runner.own_work import OwnWork
from millrace_judge.checking.check import Checker
from millrace_judge.scoring_context import ScoringContext
from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.judge_check import is_judge
from millrace_schemas.errors import Unavailable
from millrace_schemas.messages.groups import Assignment, Group, Task, nearly_all_failed
from millrace_schemas.messages.judge_checks import JudgeCheck
from millrace_services.http.hosted_models import HostedModel
from millrace_services.rewards.judge_evidence import ROLLOUTS, to_roll_out, with_replies
from millrace_services.sampling.endpoint_sampler import EndpointSampler
from millrace_services.user_code.snapshot import take_snapshot


def needs_gateway(spec: JobSpec, tasks: Sequence[Task]) -> bool:
    judges = [reward for each in spec.mix for reward in each.rewards if is_judge(reward)]
    return bool(to_roll_out(spec, tasks)) or not all(getattr(each, "base_url", None) for each in judges)


def for_sampling(spec: JobSpec) -> JobSpec:
    """A job that trains on given replies, such as a judge's, would sample none."""
    return spec.model_copy(update={"train": spec.train.model_copy(update={"algorithm": "default"})})


async def measure_judges(
    spec: JobSpec,
    tasks: Sequence[Task],
    gateway: GatewayClient | None,
    cases: int | None,
    progress: Callable[[str], object],
) -> JudgeCheck:
    snapshot, most = take_snapshot(spec), 2 * cases if cases else ROLLOUTS
    url, key = (gateway.url, gateway.api_key) if gateway else (None, None)
    async with contextlib.AsyncExitStack() as stack:
        work, sampler = OwnWork(for_sampling(spec), gateway, snapshot), None
        stack.push_async_callback(work.close)
        if count := len(to_roll_out(spec, tasks, most)):
            progress(f"sampling {spec.base_model} on {count} tasks")
            assert url
            sampler = EndpointSampler(HostedModel.at_gateway(spec.base_model, url, key))
            stack.push_async_callback(sampler.close)

        async def roll_out(assignment: Assignment) -> Group:
            assert sampler
            return await work.rolled_out(assignment, sampler)

        samples = await with_replies(spec, tasks, roll_out, most)
    if cause := nearly_all_failed([each for each in samples if each.trajectories or each.error]):
        raise Unavailable(f"the model's replies could not be sampled: {cause}")
    scoring = replace(ScoringContext.on_client(url, key), sources=snapshot.sources)

    async def report(text: str) -> None:
        progress(text)

    return await Checker(spec, scoring, report, cases).check(samples)
