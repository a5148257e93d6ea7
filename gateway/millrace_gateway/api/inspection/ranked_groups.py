"""Searching the groups that a job still keeps, newest first."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from millrace_gateway.records.evaluation.group_views import mentions, task_view, trajectory_view
from millrace_schemas.api.inspection import GroupPage, RankedGroup
from millrace_schemas.codec import from_json, from_msgpack
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group
from millrace_schemas.records.job import Job
from millrace_schemas.records.ledger import Outcome
from millrace_schemas.records.stored import Batch, Manifest
from millrace_services.rewards.advantages import advantages_of, why_untrainable
from millrace_services.storage.blobs import Blobs
from millrace_services.storage.layout import JobFiles, checkpoint_step

# What one request reads at most. The caller goes on from `next`.
MOST_STEPS, MOST_BYTES = 25, 32 * 2**20


class StoredBatch(NamedTuple):
    groups: str
    manifest: str | None  # none for the groups that stopped a job early


@dataclass
class Wanted:
    search: str = ""
    outcome: Outcome | None = None
    step: int | None = None


async def stored_batches(blobs: Blobs, job: Job) -> dict[int, StoredBatch]:
    """By step. The groups that stopped a job early stand at the step that was never made."""
    files, found = JobFiles(job.id), {}
    for name in await blobs.names(files.batches):
        step = checkpoint_step(name)
        if step is not None and (step < job.step or name == job.checkpoint):
            found[step] = StoredBatch(f"{files.batches}/{name}", f"{files.manifests}/{name}")
    if job.early_stop and job.early_stop.groups:
        found[job.step + 1] = StoredBatch(job.early_stop.groups, None)
    return found


async def search_groups(blobs: Blobs, job: Job, wanted: Wanted, after: str | None, limit: int) -> GroupPage:
    batches = await stored_batches(blobs, job)
    start, passed = map(int, after.split("-")) if after else (job.step + 1, 0)
    steps = [step for step in sorted(batches, reverse=True) if step <= start and wanted.step in (None, step)]
    page, read = GroupPage(data=[], next=None, oldest_step=min(batches, default=None)), 0
    for count, step in enumerate(steps):
        if len(page.data) == limit or count == MOST_STEPS or read > MOST_BYTES:
            page.next = f"{step}-0"
            break
        stored = batches[step]
        try:
            content = await blobs.get(stored.groups)
            manifest = from_json(await blobs.get(stored.manifest), Manifest) if stored.manifest else None
        except FileNotFoundError:  # pruned a moment ago
            continue
        read += len(content)
        found = await asyncio.to_thread(_matching, job, step, content, manifest, wanted)
        first = passed if step == start else 0
        end = first + limit - len(page.data)
        page.data += found[first:end]
        if end < len(found):
            page.next = f"{step}-{end}"
            break
    return page


def _matching(
    job: Job, step: int, content: bytes, manifest: Manifest | None, wanted: Wanted
) -> list[RankedGroup]:
    groups = from_msgpack(content, Batch).groups
    outcomes = (
        manifest.groups
        if manifest
        else {each.ticket.index: why for each in groups if (why := why_untrainable(each))}
    )
    groups = [group for group in groups if group.ticket.index in outcomes]
    trained = [group for group in groups if outcomes[group.ticket.index] == "trained"]
    scale = TrainSpec.model_validate(job.spec["train"]).advantage_scale
    advantages = dict(
        zip((each.ticket.index for each in trained), advantages_of(trained, scale), strict=True)
    )

    def ranked(group: Group) -> RankedGroup:
        own = advantages.get(group.ticket.index, [None] * len(group.trajectories))
        trajectories = map(trajectory_view, group.trajectories, own)
        return RankedGroup(
            index=group.ticket.index,
            step=step,
            version=job.version_name(group.step),
            outcome=outcomes[group.ticket.index],
            demonstration=group.demonstration,
            error=group.error,
            task=task_view(group.task),
            attempts=sorted(trajectories, key=lambda each: (each.reward is None, -(each.reward or 0))),
        )

    return [
        ranked(group)
        for group in groups
        if wanted.outcome in (None, outcomes[group.ticket.index]) and mentions(group, wanted.search)
    ]
