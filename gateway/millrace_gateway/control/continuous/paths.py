"""The ways from traffic to a batch: which calls each takes, and what it makes of them. No I/O."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.traffic import TrafficSpec
from millrace_schemas.messages.groups import (
    UNENDED,
    Assignment,
    Group,
    Message,
    Task,
    Ticket,
    Trajectory,
    Turn,
)
from millrace_schemas.records.feed import Dislikes, Path
from millrace_schemas.records.job import Job
from millrace_schemas.records.stored import ModelRecord
from millrace_schemas.records.traffic import Call, Order, RatedCapture
from millrace_services.rewards.advantages import is_tied

BASELINE_DECAY = 0.95
REPLIES_PER_GROUP = 4


class Way(NamedTuple):
    order: Order
    wanted: Callable[[Call], bool]
    size: int
    noun: str


def open_ways(job: Job, spec: JobSpec, model: ModelRecord) -> dict[Path, Way]:
    assert spec.traffic and job.feed and job.groups_per_step
    traffic, groups = spec.traffic, job.groups_per_step
    ways: dict[Path, Way] = {}
    size = groups * REPLIES_PER_GROUP if traffic.replies_per_step == "auto" else traffic.replies_per_step
    if spec.train.learns_from == "preferences":  # which need not be the policy's own replies
        ways["corrections"] = Way("corrected", _can_be_rejected, groups, "corrections")
        if spec.train.algorithm != "dpo":
            ways["ratings"] = Way("rated", lambda call: _is_labelled(call, traffic), size, "rated replies")
    elif traffic.feedback:
        recent = recent_versions(job, spec, model)
        ways["corrections"] = Way("corrected", lambda call: True, groups, "corrections")
        ways["ratings"] = Way("rated", lambda call: call.version in recent, size, "rated replies")
    distilling = job.feed.batches.get("distil", 0) < traffic.distil_steps
    if distilling:
        ways["distil"] = Way("captured", lambda call: _teaches(call, traffic), groups, "upstream replies")
    if traffic.replay and not (distilling and model.upstream and not model.promotions):
        if traffic.answered_only:
            ways["replay"] = Way("rated", lambda call: _is_liked(call, traffic), groups, "liked replies")
            ways["replay_corrected"] = Way("corrected", lambda call: True, groups, "corrections")
        else:
            ways["replay"] = Way("captured", lambda call: True, groups, "prompts")
    return ways


def recent_versions(job: Job, spec: JobSpec, model: ModelRecord) -> set[str]:
    """Those whose rated replies train. What is being served always counts, however far training has gone."""
    assert spec.traffic
    newest = range(max(job.rewound_at, job.step - spec.train.max_staleness), job.step + 1)
    numbers = {job.first_version + step for step in newest}
    numbers |= set(model.promotions[-spec.traffic.recent_versions :])
    numbers |= {model.canary.number} if model.canary else set()
    return {f"{model.name}@{number}" for number in numbers - set(model.abandoned)}


def moving_baselines(rewards: list[float], baseline: float | None) -> tuple[list[float], float]:
    """The average that each reward is measured against, from the rewards before it, and the average after."""
    baselines, average = [], fmean(rewards) if baseline is None else baseline
    for reward in rewards:
        baselines.append(average)
        average += (1 - BASELINE_DECAY) * (reward - average)
    return baselines, average


def baseline_for(call: Call, average: float, good_reward: float) -> float:
    """An inferred reward is not on the users' scale, so a complaint may lie above their average."""
    if not call.reward_inferred or call.reward is None:
        return average
    return (max if call.reward < good_reward else min)(average, call.reward)


def dislikes_after(before: Dislikes, rewards: list[float], good_reward: float, promoted: int) -> Dislikes:
    """A rating near `good_reward`, or above another that users give, may be the top of their scale."""
    lowest = min(rewards if before.lowest is None else [*rewards, before.lowest])
    disliked = is_tied([*rewards, lowest]) and lowest < good_reward and lowest <= good_reward / 2
    earlier = before.batches if before.promoted == promoted else 0
    return Dislikes(lowest, earlier + 1 if disliked else 0, promoted)


def task_of(rated: RatedCapture, traffic: TrafficSpec) -> Task:
    """A captured prompt. Its fields are the call's metadata, and `reference` where the answer is known."""
    capture = rated.capture
    good = rated.reward is not None and rated.reward >= traffic.good_reward and capture.finish == "stop"
    answer = rated.correction or (capture.reply if good else None)
    known = {"reference": _as_field(answer)} if answer and _has_answer(answer) else {}
    return Task(
        messages=capture.messages,
        tools=capture.tools,
        fields=capture.metadata | known,
        form=capture.form,
        origin=capture.id,
        captured=True,
    )


def assignment_of(path: Path, ticket: Ticket, rated: RatedCapture, traffic: TrafficSpec) -> Assignment | None:
    task = task_of(rated, traffic)
    if path in ("replay", "replay_corrected"):
        return Assignment(ticket=ticket, task=task)
    disliked = rated.reward is not None and rated.reward < traffic.good_reward  # perhaps since it was picked
    # A correction can be deleted after its call was picked, and the reply is none the better for that.
    answer = rated.correction or (None if disliked or path == "corrections" else rated.capture.reply)
    if answer is None or not _has_answer(answer):
        return None
    # Earlier replies in the conversation are the model's own, and nobody has vouched for them.
    earlier = [each | {"weight": 0} if each["role"] == "assistant" else each for each in task.messages]
    task.messages = [*earlier, answer]
    return Assignment(ticket=ticket, task=task, demonstration=True)


def preference_of(ticket: Ticket, rated: RatedCapture, spec: JobSpec) -> Assignment | None:
    """A correction is preferred to the served reply. Without one, that reply counts as it was rated."""
    assert spec.traffic
    task, reply, correction = task_of(rated, spec.traffic), rated.capture.reply, rated.correction
    if reply and correction and _has_answer(correction) and _as_field(correction) != _as_field(reply):
        task.chosen, task.rejected = [correction], [reply]
    elif reply and not correction and rated.reward is not None and spec.train.algorithm != "dpo":
        if rated.reward < spec.traffic.good_reward:
            task.rejected = [reply]
        elif rated.capture.finish == "stop":  # or the model would learn to break off
            task.chosen = [reply]
    if reply and task.rejected and rated.capture.finish != "stop" and not spec.train.fits_a_judge:
        # Training against an end that it never wrote, of its answer or its reasoning, would teach rambling.
        task.rejected = [reply | {UNENDED: True}] if reply.get("content") else []
        if not task.rejected and spec.train.algorithm == "dpo":
            return None
    return Assignment(ticket=ticket, task=task, demonstration=True) if task.preferences else None


def rated_group(ticket: Ticket, rated: RatedCapture, turn: Turn, baseline: float, job: Job) -> Group:
    capture = rated.capture
    assert capture.reply
    trajectory = Trajectory(
        messages=[capture.reply], turns=[turn], finish=capture.finish, reward=rated.reward
    )
    step = int(capture.version.rpartition("@")[2]) - job.first_version
    return Group(
        ticket=ticket,
        task=Task(messages=capture.messages, tools=capture.tools, origin=capture.id, captured=True),
        policy=capture.policy,
        step=step if 0 <= step <= job.step else 0,
        trajectories=[trajectory],
        baseline=baseline,
    )


def may_yet_be_rated(call: Call, traffic: TrafficSpec, served_after: float) -> bool:
    """Of an upstream's reply. An imported call came with its feedback."""
    return _teaches(call, traffic) and bool(call.version) and call.reward is None and call.time > served_after


def _teaches(call: Call, traffic: TrafficSpec) -> bool:
    ours = "@" in call.version and "/" not in call.version
    liked = call.reward is None or call.reward >= traffic.good_reward
    return call.replied and not ours and liked and not call.corrected


def _can_be_rejected(call: Call) -> bool:
    """Also a served reply that was cut off: one that rambles is what users complain of."""
    return call.replied or bool(call.version)


def _is_labelled(call: Call, traffic: TrafficSpec) -> bool:
    disliked = call.reward is not None and call.reward < traffic.good_reward
    return _is_liked(call, traffic) or (disliked and _can_be_rejected(call) and not call.corrected)


def _is_liked(call: Call, traffic: TrafficSpec) -> bool:
    return (
        call.replied and not call.corrected and call.reward is not None and call.reward >= traffic.good_reward
    )


def _has_answer(reply: Message) -> bool:
    """One that never left its reasoning has none."""
    return bool(reply.get("content") or reply.get("tool_calls"))


def _as_field(answer: Message) -> Message | str:
    return answer if answer.get("tool_calls") else answer.get("content") or ""
