"""The program in the process of an environment class or a rollout function. It serves many attempts."""

import asyncio
import importlib
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from millrace_rollout.agent_wire import Leave, Outcome, Request, Run, Setup, Step
from millrace_rollout.observations import read_setup, read_step, read_tools
from millrace_rollout.rollout_task import call_rollout
from millrace_schemas.errors import BadInput
from millrace_services.user_code.callables import Signature, import_callable, is_async
from millrace_services.user_code.child import start
from millrace_services.user_code.returns import too_slow, users_traceback
from millrace_services.user_code.wire import Loaded, Returned

ATTEMPTS = 256


class Instance:
    """One attempt's environment. Its plain methods share one thread, as SQLite and its like demand."""

    def __init__(self) -> None:
        self.environment: Any = None
        self._thread = ThreadPoolExecutor(1)  # ends when this is collected

    async def call(self, function: Callable[[], Any], on_the_loop: bool = False) -> Any:
        loop = asyncio.get_running_loop()
        returned = function() if on_the_loop else await loop.run_in_executor(self._thread, function)
        return await returned if inspect.isawaitable(returned) else returned


class AgentCode:
    def __init__(self, path: Path, name: str) -> None:
        self._instances: dict[int, Instance] = {}
        self._leaving: dict[int, asyncio.Event] = {}
        self._code = import_callable(path, name, "class or function")
        self.loaded = Loaded(capacity=ATTEMPTS)
        if inspect.isclass(self._code):
            self._inspect_class(f"{path}: {name}")
        elif len(Signature(self._code).required(but=())) > 2 or not is_async(inspect.unwrap(self._code)):
            raise BadInput(f"{path}: write {name} as `async def {name}(client, task)`")
        else:
            importlib.import_module("openai.resources.chat")  # takes seconds, which no attempt should pay

    async def answer(self, request: Request) -> Outcome:
        if isinstance(request, Run):
            return await self._run(request)
        work = asyncio.create_task(_contained(self._act(request)))
        await asyncio.wait([work], timeout=request.seconds)
        if work.done():
            return work.result()
        work.cancel()
        return Outcome(reward=Returned(error=too_slow(request.seconds)), stuck=True)

    def _inspect_class(self, place: str) -> None:
        if not callable(getattr(self._code, "step", None)):
            raise BadInput(f"{place} needs a method `step(self, action)`")
        if needed := Signature(self._code).required(but=()):
            raise BadInput(f'{place} is made with no arguments; take "{needed[0]}" in `setup` instead')
        if setup := getattr(self._code, "setup", None):
            signature = Signature(setup)
            self.loaded.required_fields, self.loaded.place = signature.required(but=["self"]), signature.place

    async def _act(self, request: Setup | Step | Leave) -> Outcome:
        if isinstance(request, Setup):
            return await self._set_up(request)
        if isinstance(request, Step):
            instance = self._instances[request.attempt]
            step = instance.environment.step
            return read_step(
                await instance.call(partial(step, request.action), is_async(step)), request.limit
            )
        if request.attempt in self._leaving:
            self._leaving[request.attempt].set()
        ended = self._instances.pop(request.attempt, None)
        if ended and (close := getattr(ended.environment, "close", None)):
            await ended.call(close, is_async(close))
        return Outcome()

    async def _set_up(self, request: Setup) -> Outcome:
        instance = self._instances[request.attempt] = Instance()
        instance.environment = await instance.call(self._code, is_async(getattr(self._code, "step", print)))
        outcome = Outcome()
        if setup := getattr(instance.environment, "setup", None):
            call = partial(Signature(setup).call, setup, request.fields)
            outcome = read_setup(await instance.call(call, is_async(setup)), request.limit)
        outcome.tools = read_tools(getattr(instance.environment, "tools", None))
        return outcome

    async def _run(self, request: Run) -> Outcome:
        async def run() -> Outcome:
            return Outcome(reward=await call_rollout(self._code, request.url, request.key, request.task))

        leaving = self._leaving[request.attempt] = asyncio.Event()
        work, left = asyncio.ensure_future(_contained(run())), asyncio.ensure_future(leaving.wait())
        await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        del self._leaving[request.attempt]
        left.cancel()
        if work.done():
            return work.result()
        work.cancel()
        return Outcome(stuck=True)  # a thread that it waited for may still be running


async def _contained(work: Awaitable[Outcome]) -> Outcome:
    """Inside the task, since a SystemExit that leaves one ends the whole event loop."""
    try:
        return await work
    except BadInput as error:
        return Outcome(reward=Returned(error=str(error)))
    except BaseException as error:
        return Outcome(reward=Returned(error=users_traceback(error)))


if __name__ == "__main__":
    code, pipes = start(AgentCode)
    pipes.answer_together(Request, code.answer)
