"""Imports a user's function, calls it as its signature asks, and reads what it returns."""

import importlib.util
import inspect
import math
import reprlib
import sys
import traceback
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from millrace_judge.python.wire import Call, Loaded, Result
from millrace_schemas.errors import BadInput, describe

OFFERED = ("messages", "trajectory")
MOST_DETAILS = 64
NAME_CHARACTERS = 100
TEXT_CHARACTERS = 3000


class RewardFunction:
    def __init__(self, path: Path, name: str) -> None:
        self._function = _import_function(path, name)
        parameters = list(inspect.signature(self._function).parameters.values())
        self._takes_any_field = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = {
            each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        first = next(iter(self._named), None)
        renamed = first and first not in OFFERED and "completion" not in self._named
        self._completion = first if first and renamed else "completion"
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        self.loaded = Loaded(
            is_async=any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))),
            wants_messages="messages" in self._named,
            wants_trajectory="trajectory" in self._named,
            required_fields=[
                name
                for name, each in self._named.items()
                if each.default is each.empty and name not in (self._completion, *OFFERED)
            ],
            place=f"{code.co_filename} line {code.co_firstlineno}" if code else str(path),
        )

    def __call__(self, call: Call) -> Any:
        offered = {"messages": call.messages, "trajectory": call.trajectory}
        values = {
            **call.fields,
            **{name: value for name, value in offered.items() if name in self._named},
            self._completion: call.completion,
        }
        positional = [
            values.pop(name, each.default)
            for name, each in self._named.items()
            if each.kind is each.POSITIONAL_ONLY and (name in values or each.default is not each.empty)
        ]
        if not self._takes_any_field:
            values = {name: value for name, value in values.items() if name in self._named}
        return self._function(*positional, **values)


def read_result(call_id: int, returned: object) -> Result:
    """Keeps only numbers and short text, so whatever the function returns, the message is small."""
    details: dict[object, object] = {}
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict):
        returned, details = returned
    result = Result(call_id, _number(returned))
    notes = []
    for key, detail in islice(details.items(), MOST_DETAILS):
        name = _short(str(key), NAME_CHARACTERS)
        if isinstance(detail, str):
            notes.append(detail if name == "reason" else f"{name}: {detail}")
        elif (number := _number(detail)) is not None:
            result.metrics[name] = number
    result.reason = _short("\n".join(notes), TEXT_CHARACTERS) or None
    if result.value is None:
        result.error = _short(f"returned {reprlib.repr(returned)}, not a finite number", TEXT_CHARACTERS)
    return result


def users_traceback(error: BaseException) -> str:
    """The cause first, since reports often show one line; then the frames that are the user's."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    headline = _short(describe(error), 300)
    return f"{headline}\n{_short(''.join(report.format()), TEXT_CHARACTERS)}".strip()


def _import_function(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise BadInput(f"{path}: no such file")
    sys.path.insert(0, str(path.parent))
    # Under its own name, so that a sibling can import it, unless that would hide a module in use.
    module_name = f"{path.stem}_reward" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        # From the source: cached bytecode misses an edit of the same size within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise BadInput(f"{path} line {line or 1}: {users_traceback(error)}") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        found = [
            key
            for key, each in vars(module).items()
            if inspect.isfunction(each) and each.__module__ == module_name
        ]
        raise BadInput(f'{path}: no function "{name}" (found: {", ".join(found) or "none"})')
    return function


def _number(value: Any) -> float | None:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def _short(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="replace").decode()
