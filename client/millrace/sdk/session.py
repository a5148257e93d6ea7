"""A connection to Millrace, and the judges that are reached through it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError

from millrace.gateway_client import GatewayClient
from millrace.remote import RemoteJob
from millrace.sdk.model import Model
from millrace.stack.session import gateway_session
from millrace_judge.reward_set import RewardSet
from millrace_judge.scoring_context import ScoringContext
from millrace_schemas.api.jobs import JobView
from millrace_schemas.config.agent import AgentSpec
from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.rewards import FittedReward, RulerReward
from millrace_schemas.config.section import Section
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput, MillraceError, NotFound
from millrace_schemas.messages.groups import Group
from millrace_schemas.runner_api import CurrentVersion
from millrace_services.process.settings import Settings

S = TypeVar("S", bound=Section)
MOST_STEPS = 10_000  # a job reserves a version number for each step that it may take
_current: ContextVar["Session"] = ContextVar("session")


class Session:
    """Get one from `connect`."""

    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._scoring = ScoringContext.on_client(gateway.url, gateway.api_key)
        self._models: list[Model] = []
        self._reward_sets: dict[str, RewardSet] = {}

    async def create_model(
        self, name: str, base_model: str, *, max_turns: int = 10, timeout: float = 60, **train: Any
    ) -> Model:
        """`train` takes the keys of a job file's `[train]`; the two before it, those of `[environment]`."""
        limits = _section(AgentSpec, max_turns=max_turns, timeout=timeout)
        settings = _section(TrainSpec, **{"steps": MOST_STEPS} | train)
        spec = _section(JobSpec, name=name, base_model=base_model, data={"train": "posted"}, train=settings)
        job = await asyncio.to_thread(
            self._gateway.post, "/v1/jobs", {"spec": spec.outline(), "source": "sdk"}
        )
        return await self._open(JobView(**job), limits)

    async def resume_model(self, name: str, *, max_turns: int = 10, timeout: float = 60) -> Model:
        """Goes on with a loop that was interrupted, from its last step and with its optimizer's state."""
        limits = _section(AgentSpec, max_turns=max_turns, timeout=timeout)
        for job in (await asyncio.to_thread(self._gateway.get, "/v1/jobs"))["data"]:
            has_ended = job["status"] in ("succeeded", "cancelled")
            if (job["name"], job["source"]) == (name, "sdk") and not has_ended:
                resumed = await asyncio.to_thread(self._gateway.post, f"/v1/jobs/{job['id']}/resume")
                return await self._open(JobView(**resumed), limits)
        raise NotFound(f'no loop of "{name}" was interrupted; create a model from "{name}@latest" to go on')

    async def ruler(self, group: Group, **judge: Any) -> Group:
        return await self._score(group, _section(RulerReward, type="ruler", **judge))

    async def fitted(self, group: Group, model: str, **reward: Any) -> Group:
        """Has a fitted judge score the group, in place. The session keeps the version that it first meets."""
        return await self._score(group, _section(FittedReward, type="fitted", model=model, **reward))

    async def _score(self, group: Group, reward: RulerReward | FittedReward) -> Group:
        if (key := reward.model_dump_json()) not in self._reward_sets:
            self._reward_sets[key] = RewardSet([reward], self._scoring)
        await self._reward_sets[key].score(group)
        return group

    async def _open(self, job: JobView, limits: AgentSpec) -> Model:
        remote = RemoteJob(self._gateway, job.id)
        outline = (await remote.get("/version", CurrentVersion)).outline
        train = JobSpec.model_validate(outline).train
        self._models.append(Model(self, remote, job, train, limits))
        return self._models[-1]

    async def _leave(self, interrupted: bool) -> None:
        try:
            for model in self._models:
                if interrupted:
                    self._gateway.patience = 5
                    with contextlib.suppress(MillraceError):  # the first error is the one to show
                        await model.pause()
                elif (await model.refresh()).status != "paused":
                    await model.finish()
        finally:
            await asyncio.gather(
                *map(Model.close, self._models), *map(RewardSet.close, self._reward_sets.values())
            )


@contextlib.asynccontextmanager
async def connect(url: str | None = None, api_key: str | None = None) -> AsyncIterator[Session]:
    """Connects to `url`, or MILLRACE_URL, or else the local stack, which is started if need be.

    Leaving finishes the session's jobs. Leaving by an exception pauses them.
    """
    settings = Settings.from_env()
    settings = msgspec.structs.replace(settings, url=url or settings.url, api_key=api_key or settings.api_key)
    stack = contextlib.ExitStack()
    try:
        session = Session(await asyncio.to_thread(stack.enter_context, gateway_session(settings)))
        token, interrupted = _current.set(session), True
        try:
            yield session
            interrupted = False
        finally:
            _current.reset(token)
            await session._leave(interrupted)
    finally:
        await asyncio.to_thread(stack.close)


async def ruler(group: Group, **judge: Any) -> Group:
    """Has a judge rank the group, in place. Its score is added to any reward that the rollout returned.

    `judge` takes the keys of a `ruler` reward, such as `model`, `base_url`, `api_key_env` and `rubric`.
    """
    if (session := _current.get(None)) is None:
        raise BadInput("call ruler inside `async with millrace.connect()`")
    return await session.ruler(group, **judge)


def _section(kind: type[S], /, **values: Any) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        known = f"; choose from {', '.join(kind.model_fields)}" * (first["type"] == "extra_forbidden")
        raise BadInput(
            f"{'.'.join(map(str, first['loc'][:1]))}: {first['msg']}{known}".removeprefix(": ")
        ) from error
