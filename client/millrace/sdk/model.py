"""A model that the user's own loop trains."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, get_args

import msgspec

from millrace.remote import RemoteJob, RemoteSampler
from millrace.sdk.rollouts import Rollout, Rollouts, TaskLike, as_task
from millrace_rollout.plan import Plan
from millrace_rollout.trajectories import fail
from millrace_schemas.api.jobs import EvaluationView, JobView
from millrace_schemas.config.agent import AgentSpec
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput, MillraceError, Unavailable
from millrace_schemas.messages.groups import UNFINISHED, Group, Ticket, nearly_all_failed
from millrace_schemas.records.ledger import Outcome
from millrace_schemas.runner_api import CurrentVersion, PostedGroups
from millrace_services.process.waiting import all_of
from millrace_services.user_code.returns import read_reward

POLL_SECONDS = 0.05
WAIT_SECONDS = 3600
GROUPS_AT_ONCE = 64


@dataclass(frozen=True)
class Step:
    """What one call of `train` did. Where no group could be trained on, the version is the same as before."""

    version: str
    trained: int
    tied: int
    stale: int
    failed: int
    metrics: dict[str, float]


class ModelFactory(Protocol):
    """What a fork needs of the session."""

    async def create_model(self, name: str, base_model: str, **train: Any) -> "Model": ...


class Model:
    """Get one from `Session.create_model`."""

    def __init__(
        self,
        session: ModelFactory,
        remote: RemoteJob,
        job: JobView,
        train: TrainSpec,
        limits: AgentSpec,
    ) -> None:
        self._session, self._remote, self._train, self._limits = session, remote, train, limits
        self._rollouts = Rollouts(limits)
        self._indexes = itertools.count(job.groups.issued)
        self._slots, self._training = asyncio.Semaphore(GROUPS_AT_ONCE), asyncio.Lock()
        self.job = job

    @property
    def version(self) -> str:
        """The newest, as `name@12`."""
        return self.job.version

    async def sample(self, task: TaskLike, rollout: Rollout | None = None) -> Group:
        """One group of trajectories at a task."""
        return (await self.gather([task], rollout))[0]

    async def gather(self, tasks: Iterable[TaskLike], rollout: Rollout | None = None) -> list[Group]:
        """A group for each task, all from the newest version.

        Without `rollout`, a trajectory is one reply. Score those that have no reward yet with `ruler`,
        or by setting each `reward`.
        """
        return await self._roll_out(tasks, rollout, held_out=False)

    async def train(self, groups: Sequence[Group], timeout: float = WAIT_SECONDS) -> Step:
        """Makes one update from these groups, and returns once its version can be sampled."""
        posted = _sendable(groups)
        async with self._training:
            before = await self.refresh()
            await self._remote.post("/groups", posted, dict)
            after = await self._until(lambda job: not job.groups.pending, timeout)
        if after.groups.cancelled > before.groups.cancelled:
            raise _stopped(after)
        counts = {
            name: getattr(after.groups, name) - getattr(before.groups, name) for name in get_args(Outcome)
        }
        return Step(
            version=after.version, metrics=after.metrics if after.step > before.step else {}, **counts
        )

    async def evaluate(
        self,
        tasks: Iterable[TaskLike],
        rollout: Rollout | None = None,
        score: Callable[[Group], Awaitable[object]] | None = None,
    ) -> EvaluationView:
        """One greedy trajectory at each task. `score`, such as `ruler`, scores what `rollout` does not.

        The result goes on the job's record, so that the best version is kept.
        """
        groups = await self._roll_out(tasks, rollout, held_out=True)
        if score:
            await asyncio.gather(*map(score, groups))
        return EvaluationView(**await self._remote.post("/evals", _sendable(groups), dict))

    async def fork(self, name: str, version: str | None = None, **train: Any) -> "Model":
        """A new model that starts from a version, by default the newest, with these settings changed."""
        limits = self._limits.model_dump(include={"max_turns", "timeout"})
        settings = self._train.model_dump() | limits | train
        return await self._session.create_model(name, version or self.version, **settings)

    async def finish(self) -> JobView:
        """Ends the job; its versions stay. Leaving the session does this too."""
        await self._remote.post("/finish", None, dict)
        return await self._until(lambda job: job.finished_at is not None, WAIT_SECONDS)

    async def pause(self) -> None:
        """`Session.resume_model` goes on from here, with the optimizer's state."""
        await self._remote.post("/pause", None, dict)

    async def close(self) -> None:
        await self._rollouts.close()
        await self._remote.close()

    async def _roll_out(
        self, tasks: Iterable[TaskLike], rollout: Rollout | None, held_out: bool
    ) -> list[Group]:
        current = await self._remote.get("/version", CurrentVersion)
        sampler = RemoteSampler(self._remote, current.policy)

        async def group(place: int, given: TaskLike) -> Group:
            index, eval_step = (place, current.step) if held_out else (next(self._indexes), None)
            ticket, task = Ticket(self.job.id, index, eval_step), as_task(given, place)
            async with self._slots:
                trajectories = await self._rollouts.trajectories(
                    rollout, task, sampler, Plan.for_ticket(ticket, self._train)
                )
            return Group(
                ticket=ticket, task=task, policy=current.policy, step=current.step, trajectories=trajectories
            )

        groups = await all_of(itertools.starmap(group, enumerate(tasks)))
        if all(each.error not in (None, UNFINISHED) for group in groups for each in group.trajectories):
            raise MillraceError(nearly_all_failed(groups) or "there are no tasks")
        return groups

    async def refresh(self) -> JobView:
        self.job = JobView(**await self._remote.get("", dict))
        return self.job

    async def _until(self, done: Callable[[JobView], bool], seconds: float) -> JobView:
        deadline, pause = time.monotonic() + seconds, POLL_SECONDS
        while not done(job := await self.refresh()):
            if job.status == "paused":
                raise _stopped(job)
            if time.monotonic() > deadline:
                awaited = job.waiting_for or "the learner"
                raise Unavailable(f"after {seconds:g} s, job {job.id} still waits for {awaited}")
            await asyncio.sleep(pause := min(0.5, 1.1 * pause))
        return job


def _stopped(job: JobView) -> MillraceError:
    return MillraceError(f"job {job.id} is {job.status}{f': {job.error}' if job.error else ''}")


def _sendable(groups: Sequence[Group]) -> PostedGroups:
    """A task's fields may be any objects, and hold secrets, so they stay here."""
    trajectories = [each for group in groups for each in group.trajectories]
    for trajectory in (each for each in trajectories if each.reward is not None):
        returned = read_reward(trajectory.reward)
        trajectory.reward = returned.value
        if returned.error:
            fail(trajectory, returned.error)
        elif trajectory.error == UNFINISHED:  # the user has scored it since
            trajectory.error, trajectory.ranks_last = None, False
    if all(each.reward is None and each.error != UNFINISHED for each in trajectories):
        raise BadInput(
            nearly_all_failed(groups)
            or "no trajectory has a reward: return one from the rollout, set each `reward`, or use `ruler`"
        )
    replace = msgspec.structs.replace
    plain = [replace(group, task=replace(group.task, fields={})).compact() for group in groups]
    return PostedGroups(groups=plain, id=secrets.token_hex(12))
