"""Timing a version and its upstream. A trial sends many calls at once, so its own times would mislead."""

import asyncio
import time
from collections.abc import Sequence
from itertools import islice
from statistics import median

from millrace_gateway.records.jobs.task_sets import TaskSet
from millrace_gateway.records.models.registry import Registry
from millrace_gateway.records.projects.permits import check_provider
from millrace_gateway.records.tenant import Tenant
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput, NotFound, Unavailable
from millrace_schemas.messages.groups import Form, Policy, Task
from millrace_schemas.messages.replies import Prompt, Sampler, tokens_of
from millrace_schemas.records.comparisons import Latency, Timing, UpstreamComparison
from millrace_schemas.records.intervals import percentile
from millrace_schemas.records.job import Job
from millrace_services.process.waiting import all_of
from millrace_services.sampling.policy_samplers import PolicySamplers

MOST_TASKS = 20
ENOUGH_SECONDS = 45  # then no further task begins
LONGEST_SECONDS = 480
HELLO = Prompt(messages=[{"role": "user", "content": "Reply with OK."}], max_tokens=16, temperature=0)


async def time_both(tenant: Tenant, samplers: PolicySamplers, comparison: UpstreamComparison) -> Timing:
    stage = tenant.stage
    check_provider(stage, comparison.upstream)
    version = await Registry(stage).resolve(comparison.version)
    train = TrainSpec.model_validate(version.job.spec["train"])
    if not (prompts := [_prompt(each, train) for each in await _tasks(tenant, version.job, comparison)]):
        raise NotFound("the trial's held-out calls are no longer kept, so there is nothing to time")
    policies = version.policy, Policy(comparison.upstream, upstream=True)
    sides = [samplers.of(each, stage.project.id) for each in policies]

    async def seconds(sampler: Sampler, prompt: Prompt) -> float:
        started = time.perf_counter()
        tenant.meter.served(*tokens_of(await sampler.reply(prompt)))
        return time.perf_counter() - started

    pairs: list[list[float]] = []
    failed = 0
    try:
        async with asyncio.timeout(LONGEST_SECONDS):
            await all_of(seconds(each, HELLO) for each in sides)  # loading weights is no part of latency
            enough = time.monotonic() + ENOUGH_SECONDS
            for prompt in prompts:
                try:
                    pairs.append([await seconds(each, prompt) for each in sides])
                except BadInput:  # its message may quote the call
                    failed += 1
                if time.monotonic() > enough:
                    break
    except TimeoutError:
        raise Unavailable(f"the two models did not answer within {LONGEST_SECONDS} s; try again") from None
    if not pairs:
        raise BadInput(f"{comparison.version} or {comparison.upstream} refused each of {failed} calls")
    ours, theirs = map(_latency, zip(*pairs, strict=True))
    return Timing(
        job=comparison.job, trial=comparison.trial, count=len(pairs), failed=failed, ours=ours, theirs=theirs
    )


async def _tasks(tenant: Tenant, job: Job, comparison: UpstreamComparison) -> list[Task]:
    """Spread over the trial's, as a file's first rows may all be of one kind."""
    places = list(islice(range(0, comparison.tasks, max(1, comparison.tasks // MOST_TASKS)), MOST_TASKS))
    if comparison.calls:
        kept = await tenant.traffic.read(job.name, [comparison.calls[place] for place in places])
        calls = (each.capture for each in kept.values())
        return [Task(messages=each.messages, tools=each.tools, form=each.form) for each in calls]
    rows = await TaskSet.open(tenant.stage.blobs, job.eval_tasks)
    return [task for place in places if (task := await rows.get(place)).messages]


def _prompt(task: Task, train: TrainSpec) -> Prompt:
    """As the trial asked it."""
    form = task.form or Form()
    return Prompt(
        messages=task.messages,
        tools=task.tools,
        schema=form.schema,
        must_call=form.must_call,
        thinking=form.thinking,
        max_tokens=train.reply_tokens,
        room_to_think=train.max_tokens == "auto",
        temperature=0,
    )


def _latency(seconds: Sequence[float]) -> Latency:
    return Latency(median(seconds), percentile(seconds, 0.95))
