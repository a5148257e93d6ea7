"""The program in a Python reward's process: calls the function as its signature asks."""

import inspect
from pathlib import Path
from typing import Any

from msgspec import Struct

from millrace_schemas.messages import Message, Trajectory
from millrace_services.user_code.callables import Signature, import_callable, is_async
from millrace_services.user_code.child import Pipes, start
from millrace_services.user_code.returns import read_reward, too_slow, users_traceback
from millrace_services.user_code.wire import Envelope, Loaded, Returned

OFFERED = ("messages", "trajectory")
ASYNC_CALLS = 64


class Call(Struct):
    completion: str
    fields: dict[str, Any]
    seconds: float
    messages: list[Message] | None = None
    trajectory: Trajectory | None = None


class RewardFunction:
    def __init__(self, path: Path, name: str) -> None:
        self._function = import_callable(path, name)
        self._signature = signature = Signature(self._function)
        first = next(iter(signature.named), None)
        renamed = first and first not in OFFERED and "completion" not in signature.named
        self._completion = first if first and renamed else "completion"
        self.loaded = Loaded(
            capacity=ASYNC_CALLS if is_async(self._function) else 1,
            parameters=list(signature.named),
            required_fields=signature.required(but=(self._completion, *OFFERED)),
            place=signature.place,
        )

    def answer_in_turn(self, pipes: Pipes) -> None:
        """On the main thread, where a plain function may use signals and need not be thread-safe."""
        loop = None
        for id, call in pipes.requests(Call):
            try:
                returned = self._call(call)
                if inspect.isawaitable(returned):  # an async function behind a plain decorator
                    import asyncio

                    loop = loop or asyncio.new_event_loop()
                    returned = loop.run_until_complete(returned)
                result = read_reward(returned)
            except BaseException as error:
                result = Returned(error=users_traceback(error))
            pipes.send(Envelope.around(id, result))

    async def answer(self, call: Call) -> Returned:
        import asyncio

        limit = asyncio.timeout(call.seconds)
        try:
            async with limit:
                return read_reward(await self._call(call))
        except BaseException as error:
            return Returned(error=too_slow(call.seconds) if limit.expired() else users_traceback(error))

    def _call(self, call: Call) -> Any:
        offered = {name: getattr(call, name) for name in OFFERED if name in self._signature.named}
        return self._signature.call(
            self._function, call.fields | offered | {self._completion: call.completion}
        )


if __name__ == "__main__":
    function, pipes = start(RewardFunction)
    if function.loaded.capacity > 1:
        pipes.answer_together(Call, function.answer)
    else:
        function.answer_in_turn(pipes)
