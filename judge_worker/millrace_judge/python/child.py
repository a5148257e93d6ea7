"""The program in a reward's process. Arguments: the file, the function's name, a call's time limit."""

import faulthandler
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from millrace_judge.python.function import RewardFunction, read_result, users_traceback
from millrace_judge.python.wire import LENGTH_BYTES, Call, Loaded, Result, frame
from millrace_schemas.errors import describe
from millrace_services.children import die_with_parent


class Pipes:
    """Takes stdin and stdout for itself, so that a reward's `print` and `input` cannot reach the judge."""

    def __init__(self) -> None:
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def calls(self) -> Iterator[Call]:
        while length := self._incoming.read(LENGTH_BYTES):
            yield msgspec.msgpack.decode(self._incoming.read(int.from_bytes(length)), type=Call)
        os._exit(0)  # the judge is gone, and the reward's own threads must not keep this process

    def send(self, message: Loaded | Result) -> None:
        self._outgoing.write(frame(message))
        self._outgoing.flush()


def serve_in_turn(function: RewardFunction, pipes: Pipes) -> None:
    """On the main thread, where a plain function may use signals and need not be thread-safe."""
    loop = None
    for call in pipes.calls():
        try:
            returned = function(call)
            if inspect.isawaitable(returned):  # an async function behind a plain decorator
                import asyncio

                loop = loop or asyncio.new_event_loop()
                returned = loop.run_until_complete(returned)
            result = read_result(call.id, returned)
        except BaseException as error:
            result = Result(call.id, error=users_traceback(error))
        pipes.send(result)


def serve_together(function: RewardFunction, pipes: Pipes, seconds: float) -> None:
    import asyncio  # slow to import, and most rewards do without

    loop = asyncio.new_event_loop()
    running: dict[int, Any] = {}  # the loop holds its tasks only weakly

    async def answer(call: Call) -> None:
        running[call.id] = asyncio.current_task()
        limit = asyncio.timeout(seconds)
        try:
            async with limit:
                result = read_result(call.id, await function(call))
        except BaseException as error:
            late = f"did not return in {seconds:g} s; fix it, or raise its `timeout`"
            result = Result(call.id, error=late if limit.expired() else users_traceback(error))
        pipes.send(result)
        del running[call.id]

    def take_calls() -> None:
        for call in pipes.calls():
            asyncio.run_coroutine_threadsafe(answer(call), loop)

    threading.Thread(target=take_calls, daemon=True).start()
    loop.run_forever()


def main(file: str, name: str, seconds: str) -> None:
    die_with_parent()
    pipes = Pipes()
    faulthandler.enable()  # a crash of the interpreter still names the user's line
    path = Path(file).absolute()
    try:
        if path.parent.is_dir():
            os.chdir(path.parent)
        function = RewardFunction(path, name)
    except Exception as error:
        pipes.send(Loaded(error=describe(error)))
        return
    pipes.send(function.loaded)
    if function.loaded.is_async:
        serve_together(function, pipes, float(seconds))
    else:
        serve_in_turn(function, pipes)


if __name__ == "__main__":
    main(*sys.argv[1:])
