"""A job's tasks: those to train on, and those held out."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from millrace.files.columns import find_column
from millrace.files.json_rows import finite
from millrace.files.prompts import PLACEHOLDER, build_prompt
from millrace.files.reward_source import field_spellings, parse_reward
from millrace.files.rows import Row, file_name, read_rows
from millrace_schemas.errors import BadInput
from millrace_schemas.job_spec import DataSpec, JobSpec
from millrace_schemas.messages import Task
from millrace_schemas.reward_spec import PythonReward

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 200
_FEW_HELD_OUT = 20
_DEEPEST = 64
_WIRE_INTEGERS = range(-(2**63), 2**64)


class TaskSets(NamedTuple):
    train: list[Task]
    eval: list[Task]
    field_names: set[str]  # every key of any task's `fields`
    notes: list[str]  # worth telling the user, but no reason to stop


def load_tasks(spec: JobSpec) -> TaskSets:
    """`spec` is as `load_job` gives it, with absolute paths."""
    spellings = _reward_spellings(spec)
    train = _read_tasks(spec.data.train, spec.data, spellings)
    notes = _template_notes(spec.data, train[0])
    if spec.data.eval is None:
        total = len(train)
        train, held_out = _hold_out(train, file_name(spec.data.train), notes)
        notes.append(f"held out {len(held_out)} of {total} rows; set eval under [data] to choose your own")
    else:
        held_out = _read_tasks(spec.data.eval, spec.data, spellings)
        trained = set(map(_digest, train))
        if seen := sum(_digest(task) in trained for task in held_out):
            notes.append(
                f"{seen} of {len(held_out)} held-out prompts also stand in {file_name(spec.data.train)}, "
                "so the held-out score may flatter the model"
            )
    notes += _padding_notes(train + held_out, spellings)
    if len(held_out) < _FEW_HELD_OUT:
        notes.append(f"with only {len(held_out)} held out, the held-out score will be noisy")
    return TaskSets(train, held_out, {name for task in train + held_out for name in task.fields}, notes)


def _reward_spellings(spec: JobSpec) -> list[str]:
    files = [
        reward.function.rpartition(":")[0] for reward in spec.rewards if isinstance(reward, PythonReward)
    ]
    return sorted({name for file in files for name in field_spellings(parse_reward(Path(file)))})


def _read_tasks(location: str, data: DataSpec, spellings: list[str]) -> list[Task]:
    tasks = []
    aliases: dict[tuple[str, ...], dict[str, str]] = {}
    for row in read_rows(location):
        messages, fields = build_prompt(row, data)
        columns = tuple(fields)
        if columns not in aliases:
            aliases[columns] = {name: found for name in spellings if (found := find_column(name, columns))}
        # A reward that asks for `Label` gets the column `label` under that name too.
        fields |= {name: fields[column] for name, column in aliases[columns].items()}
        tasks.append(
            Task(messages=_sendable(messages, row), fields=_sendable(fields, row), origin=row.origin)
        )
    if not tasks:
        raise BadInput(
            f"{file_name(location)}: no rows; a table needs a header and at least one line below it"
        )
    return tasks


def _sendable(value: Any, row: Row, depth: int = 0) -> Any:
    """The value as it can travel in both MessagePack and JSON."""
    if isinstance(value, str) and value.isascii():  # nearly every value, so it goes first
        return value
    if depth > _DEEPEST:
        raise BadInput(f"{row.origin}: the row is nested too deeply; flatten it")
    match value:
        case str():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadInput(
                    f"{row.origin}: the text holds half of a character (a lone surrogate); remove it"
                ) from error
        case dict():
            return {_sendable(key, row): _sendable(item, row, depth + 1) for key, item in value.items()}
        case list():
            return [_sendable(item, row, depth + 1) for item in value]
        case int() if value not in _WIRE_INTEGERS:
            return str(value)
        case float():
            return finite(value)
    return value


def _template_notes(data: DataSpec, first: Task) -> list[str]:
    notes = []
    if data.prompt is not None and not PLACEHOLDER.search(f"{data.prompt}\n{data.system}"):
        example = next(iter(first.fields), "text")
        notes.append(f"every prompt is the same, as it names no column in two braces, like {{{{{example}}}}}")
    if find_column("system", first.fields) and first.messages[0]["role"] != "system":
        notes.append('the column "system" is not sent; to send it, set system = "{{system}}" under [data]')
    return notes


def _padding_notes(tasks: list[Task], spellings: list[str]) -> list[str]:
    """Cells are kept as typed, so a label with a stray space would never equal a reply."""
    for task in tasks:
        for name in spellings:
            value = task.fields.get(name)
            if isinstance(value, str) and value != value.strip(" ") and len(value.split()) == 1:
                return [f'{task.origin}: {name} is "{value}", and your reward gets it with the spaces']
    return []


def _digest(task: Task) -> int:
    return int.from_bytes(hashlib.sha256(msgspec.json.encode(task.messages, order="sorted")).digest()[:8])


def _hold_out(tasks: list[Task], name: str, notes: list[str]) -> tuple[list[Task], list[Task]]:
    """A prompt's own hash decides, so reordering or adding rows holds out none that was trained on."""
    digests = list(map(_digest, tasks))
    copies = Counter(digests)
    if len(copies) < 2:
        causes = "".join(f"; {note}" for note in notes)
        raise BadInput(
            f"{name}: only one distinct prompt, so none can be held out{causes}; "
            "add rows, or set eval under [data]"
        )
    chosen: set[int] = set()
    count = 0
    for digest in sorted(copies)[:-1]:
        if chosen and (digest >= HELD_OUT_SHARE * 2**64 or count >= MOST_HELD_OUT):
            break
        chosen.add(digest)
        count += copies[digest]
    pairs = list(zip(tasks, digests, strict=True))
    return [task for task, each in pairs if each not in chosen], [
        task for task, each in pairs if each in chosen
    ]
