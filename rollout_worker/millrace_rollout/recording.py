"""The calls that one attempt of a rollout function makes, kept as the tokens that were sampled."""

import asyncio
import time

import msgspec

from millrace_rollout.plan import Plan
from millrace_rollout.trajectories import add_own_reward, add_reply
from millrace_schemas.errors import BadInput
from millrace_schemas.messages import Finish, Message, Task, Trajectory
from millrace_schemas.replies import ContextFull, Prompt, Reply, Sampler
from millrace_services.user_code.wire import Returned


class Recording:
    def __init__(self, task: Task, sampler: Sampler, plan: Plan, max_turns: int) -> None:
        self._task, self._sampler, self._plan, self._max_turns = task, sampler, plan, max_turns
        self._trajectory = Trajectory(messages=[])
        self._calls = self._open_calls = 0
        self._active_at = time.monotonic()
        self._failure: Exception | None = None
        self._cut_off: Finish | None = None  # we refused a call, so what the function raises is not its fault

    async def reply(self, asked: Prompt) -> list[Reply]:
        """The job's temperature stands in for the caller's, since the learner must match the sampler."""
        if self._calls >= self._max_turns:
            self._cut_off = "turns"
            raise BadInput(f"this attempt has had its {self._max_turns} replies (max_turns)")
        plan = self._plan.part(self._calls)
        prompt = msgspec.structs.replace(
            asked,
            max_tokens=min(asked.max_tokens, plan.max_tokens),
            temperature=plan.temperature,
            top_p=1.0,
            seed=plan.seed,
            affinity=plan.affinity,
        )
        self._calls += 1
        replies = await self._sample(prompt)
        for reply in reversed(replies):
            self._trajectory.messages = self._after_the_task(prompt.messages)
            add_reply(self._trajectory, reply)
        return replies

    async def stalled(self, seconds: float) -> None:
        """Returns once the function has gone that long with no call open: waiting for the model is free."""
        while (left := seconds if self._open_calls else self._active_at + seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def finish(self, returned: Returned) -> Trajectory:
        """Its turns are those of every call; its messages are the last call's. Raises what was our fault."""
        if self._failure:
            raise self._failure
        if not (self._cut_off and returned.error):
            add_own_reward(self._trajectory, returned)
        self._trajectory.finish = self._cut_off or self._trajectory.finish
        if not self._trajectory.messages and not self._trajectory.error:
            self._trajectory.error = (
                "the rollout function never called the model; use its `client`, "
                "or pass on `client.base_url` and `client.api_key`"
            )
        return self._trajectory

    async def _sample(self, prompt: Prompt) -> list[Reply]:
        self._open_calls += 1
        try:
            return await self._sampler.reply(prompt)
        except ContextFull:
            self._cut_off = "truncated" if self._trajectory.messages else None
            raise
        except BadInput:
            raise
        except Exception as error:
            self._failure = error
            raise
        finally:
            self._open_calls -= 1
            self._active_at = time.monotonic()

    def _after_the_task(self, messages: list[Message]) -> list[Message]:
        own = self._task.messages
        return messages[len(own) :] if messages[: len(own)] == own else list(messages)
