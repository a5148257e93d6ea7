"""Uploaded tasks: one JSON Lines file and an index, so that any task is one ranged read."""

import contextlib
import random
import re
import secrets
import tempfile
from array import array
from collections.abc import AsyncIterator
from functools import lru_cache
from pathlib import Path

import msgspec
from pydantic import ValidationError

from millrace_schemas.chat_api import ChatMessage
from millrace_schemas.codec import from_json, from_msgpack, to_json, to_msgpack
from millrace_schemas.errors import BadInput, MillraceError, NotFound
from millrace_schemas.messages import Task
from millrace_schemas.records import TaskIndex
from millrace_services.blobs import Blobs

TASK_BYTES = 16 * 2**20


class TaskSet:
    def __init__(self, blobs: Blobs, id: str, offsets: list[int]) -> None:
        self._blobs, self.id, self._offsets = blobs, id, offsets

    @classmethod
    async def store(cls, blobs: Blobs, body: AsyncIterator[bytes]) -> "TaskSet":
        offsets, number = [0], 0
        with tempfile.NamedTemporaryFile(prefix="millrace-") as spool:
            async for line in _lines(body):
                number += 1
                if line.strip():
                    offsets.append(offsets[-1] + spool.write(to_json(_task(line, number)) + b"\n"))
            if len(offsets) == 1:
                raise BadInput("the body holds no tasks; send one JSON object a line")
            spool.flush()
            tasks = cls(blobs, f"tasks-{secrets.token_hex(8)}", offsets)
            await blobs.put(f"{folder_of(tasks.id)}/tasks.jsonl", Path(spool.name))
        await blobs.put(f"{folder_of(tasks.id)}/index", to_msgpack(TaskIndex(offsets=offsets)))
        return tasks

    @classmethod
    async def open(cls, blobs: Blobs, id: str) -> "TaskSet":
        with contextlib.suppress(FileNotFoundError):
            if re.fullmatch("tasks-[0-9a-f]+", id):
                return cls(
                    blobs, id, from_msgpack(await blobs.get(f"{folder_of(id)}/index"), TaskIndex).offsets
                )
        raise NotFound(f'there is no task set "{id}"')

    def __len__(self) -> int:
        return len(self._offsets) - 1

    async def get(self, number: int) -> Task:
        start, end = self._offsets[number : number + 2]
        return from_json(await self._blobs.get(f"{folder_of(self.id)}/tasks.jsonl", start, end), Task)

    async def draw(self, index: int, seed: int) -> Task:
        """The task of a job's nth group: each epoch goes through all of them in a new order."""
        epoch, place = divmod(index, len(self))
        return await self.get(_order(len(self), seed, epoch)[place])


def folder_of(task_set: str) -> str:
    return f"task-sets/{task_set}"


@lru_cache(16)
def _order(count: int, seed: int, epoch: int) -> "array[int]":
    order = array("L", range(count))
    random.Random(f"{seed}/{epoch}").shuffle(order)
    return order


def _task(line: bytes, number: int) -> Task:
    try:
        task = from_json(line, Task)
        messages = [ChatMessage.model_validate(message).plain() for message in task.messages]
        to_msgpack(task)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"line {number}: a message's {first['loc'][0]}: {first['msg']}") from error
    except (MillraceError, OverflowError, RecursionError, UnicodeError) as error:
        raise BadInput(f"line {number}: {error}") from error
    if not messages:
        raise BadInput(f"line {number}: a task needs at least one message")
    return msgspec.structs.replace(task, messages=messages)


async def _lines(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in body:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
        if len(rest) > TASK_BYTES:
            raise BadInput(f"a task may take at most {TASK_BYTES // 2**20} MiB")
    yield rest
