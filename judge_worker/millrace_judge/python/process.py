"""One reward's process, seen from the judge."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
from typing import TypeVar

import msgspec
import structlog

from millrace_judge.python.wire import LENGTH_BYTES, Call, Loaded, Result, frame
from millrace_schemas.errors import BadInput, MillraceError, describe
from millrace_schemas.messages import Task, Trajectory
from millrace_schemas.reward_spec import PythonReward

T = TypeVar("T")
log = structlog.get_logger()

OUTPUT_CHARACTERS = 2000
GRACE_SECONDS = 1  # for an async function's own process to cancel it


class ProcessLost(MillraceError):
    """The process died or was killed with this call unanswered."""

    def __init__(self, cause: str, shared: bool) -> None:
        super().__init__(cause)
        self.shared = shared  # other calls were running, so this one may be blameless


class RewardProcess:
    def __init__(self, reward: PythonReward, log_output: bool = True) -> None:
        self._reward = reward
        self._log_output = log_output
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Result | ProcessLost]] = {}
        self._output = ""
        self._process: asyncio.subprocess.Process | None = None
        self._readers: list[asyncio.Task[None]] = []
        self._lost: str | None = None
        self.loaded: Loaded | None = None

    @property
    def alive(self) -> bool:
        return self._lost is None

    async def start(self) -> Loaded:
        """Raises BadInput if the function cannot be imported."""
        file, _, name = self._reward.function.rpartition(":")
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-B", "-u", "-m", "millrace_judge.python.child"),
            *(file, name, str(self._reward.timeout)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the judge, which drains; it must not fail attempts
        )
        self._readers.append(asyncio.create_task(self._read_output()))
        try:
            loaded = await self._receive(Loaded)
        except asyncio.IncompleteReadError:
            raise BadInput(f"{file}: while it was imported, {await self._cause_of_death()}") from None
        if loaded.error:
            raise BadInput(loaded.error)
        self._readers.append(asyncio.create_task(self._read_results()))
        self.loaded = loaded
        return loaded

    async def call(self, task: Task, attempt: Trajectory) -> Result:
        assert self.loaded and self._process and self._process.stdin
        if self._lost:
            raise ProcessLost(self._lost, shared=True)
        call = Call(next(self._ids), attempt.completion, task.fields)
        if self.loaded.wants_messages:
            call.messages = task.messages + attempt.messages
        if self.loaded.wants_trajectory:
            call.trajectory = attempt
        answer = self._waiting[call.id] = asyncio.get_running_loop().create_future()
        self._process.stdin.write(frame(call))
        try:
            seconds = self._reward.timeout
            await asyncio.wait([answer], timeout=seconds + GRACE_SECONDS * self.loaded.is_async)
            if not answer.done():
                self.kill(f"did not return in {seconds:g} s; fix it, or raise its `timeout`")
        except asyncio.CancelledError:
            self.kill("its call was cancelled")  # or the next call would queue behind this one
            raise
        result: Result | ProcessLost = answer.result()
        if isinstance(result, ProcessLost):
            raise result
        return result

    def kill(self, cause: str = "its process was stopped") -> None:
        """Ends the process and whatever it started, and fails the calls that it holds."""
        if self._lost:
            return
        self._lost = cause
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for answer in self._waiting.values():
            answer.set_result(ProcessLost(cause, shared=len(self._waiting) > 1))
        self._waiting.clear()

    async def close(self) -> None:
        self.kill()
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(TimeoutError):  # a daemon that the reward started may hold the pipes
                await asyncio.wait_for(asyncio.gather(self._process.wait(), *self._readers), 2)

    async def _receive(self, kind: type[T]) -> T:
        assert self._process and self._process.stdout
        length = int.from_bytes(await self._process.stdout.readexactly(LENGTH_BYTES))
        return msgspec.msgpack.decode(await self._process.stdout.readexactly(length), type=kind)

    async def _read_results(self) -> None:
        try:
            while True:
                result = await self._receive(Result)
                if answer := self._waiting.pop(result.id, None):
                    answer.set_result(result)
        except asyncio.IncompleteReadError:
            self.kill(await self._cause_of_death())
        except msgspec.DecodeError as error:
            self.kill(f"its process sent something unreadable: {describe(error)}")

    async def _read_output(self) -> None:
        assert self._process and self._process.stderr
        while chunk := await self._process.stderr.read(1 << 20):
            text = chunk.decode(errors="replace")
            self._output = (self._output + text)[-OUTPUT_CHARACTERS:]
            if self._log_output and text.strip():
                log.info("reward printed", reward=self._reward.label, text=text.strip()[:OUTPUT_CHARACTERS])

    async def _cause_of_death(self) -> str:
        assert self._process
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.wait(self._readers[:1])
                await self._process.wait()
        status = self._process.returncode
        how = f"was killed ({signal.strsignal(-status)})" if status and status < 0 else f"exited ({status})"
        return f"its process {how}\n{self._output}".strip()
