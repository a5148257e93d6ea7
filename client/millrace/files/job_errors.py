"""pydantic's findings about a job file, in plain words."""

import difflib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from millrace.files.columns import find_column
from millrace_schemas.job_spec import DataSpec, JobSpec, TrainSpec
from millrace_schemas.reward_spec import PythonReward, RulerReward

Key = tuple[str | int, ...]
"""The way to a value, such as ("rewards", 0, "weight")."""

_SECTIONS: dict[str, type[BaseModel]] = {
    "": JobSpec,
    "data": DataSpec,
    "train": TrainSpec,
    "python": PythonReward,
    "ruler": RulerReward,
}
_PLACES = {
    "": "at the top, above every table",
    "data": "under [data]",
    "train": "under [train]",
    "python": 'under [[rewards]] with type = "python"',
    "ruler": 'under [[rewards]] with type = "ruler"',
}
_NOT_YET = {"environment", "environments", "mcp_servers", "traffic", "promotion", "triggers", "warmup"}
_OTHER_NAMES = {  # what other trainers call them
    ("", "model"): "base_model",
    ("train", "lr"): "learning_rate",
    ("train", "epochs"): "steps",
    ("train", "batch_size"): "groups_per_step",
    ("train", "num_generations"): "group_size",
    ("train", "beta"): "kl",
    ("data", "test"): "eval",
    ("data", "validation"): "eval",
}
_KINDS = {"integer": "a whole number", "number": "a number", "string": "text in quotes"}
_BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def explain(error: ValidationError) -> tuple[Key, str]:
    """The one finding to show, and the key that it is about."""
    # A misspelt key also makes the right one missing, and the misspelling is the cause.
    finding = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    section, table, rest = _split(finding["loc"])
    key = (*table, *rest[:1])
    name = str(rest[0]) if rest else ""
    if finding["type"] == "extra_forbidden":
        return key, _unknown(name, section)
    if finding["type"].startswith("union_tag"):
        return (*key, "type"), _reward_type(finding["input"])
    if finding["type"] == "value_error":
        cause = str(finding["ctx"]["error"])
        return key, cause if cause.startswith(name) else f"{name}: {cause}"
    return key, _wrong_value(finding, name, section)


def _split(location: Key) -> tuple[str, Key, Key]:
    """The section, the way to its table, and what is left. pydantic puts a reward's type in the way."""
    match location:
        case ("rewards", int(), str(kind), *_):
            return kind, location[:2], location[3:]
        case ("rewards", int()):
            return "", location, ()
        case ("data" | "train" as section, _, *_):
            return str(section), location[:1], location[1:]
    return "", (), location


def _unknown(name: str, section: str) -> str:
    if name in _NOT_YET:
        return f'"{name}" is not supported yet; remove it'
    here = list(_SECTIONS[section].model_fields)
    homes = {key: home for home, model in reversed(_SECTIONS.items()) for key in model.model_fields}
    nearest = (
        find_column(name, here)
        or _OTHER_NAMES.get((section, name))
        or find_column(name, homes)
        or _closest(name, [*here, *homes])
    )
    if nearest is None:
        return f'unknown key "{name}"; the keys {_PLACES[section]} are {", ".join(here)}'
    if nearest in here:
        return f'unknown key "{name}"; did you mean "{nearest}"?'
    if nearest == name:
        return f'unknown key "{name}" here; it belongs {_PLACES[homes[name]]}'
    return f'unknown key "{name}"; did you mean "{nearest}", which belongs {_PLACES[homes[nearest]]}?'


def _closest(name: str, known: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1)), None)


def _reward_type(reward: Mapping[str, Any]) -> str:
    if "type" not in reward:
        return 'this reward needs type = "python" or type = "ruler"'
    return f'type must be "python" or "ruler", not {_shown(reward["type"])}'


def _wrong_value(finding: Mapping[str, Any], name: str, section: str) -> str:
    value = finding["input"]
    if name == "data" and finding["type"] == "missing":
        return 'no [data] table; add one, with train = "your-file.csv"'
    if not section and name in ("data", "train"):
        return f"{name} must be a table: write [{name}] on a line of its own, and its keys below"
    if not section and name in ("rewards", ""):
        return "write each reward as a [[rewards]] table, with two brackets, or leave rewards out"
    if finding["type"] == "missing":
        meaning = _SECTIONS[section].model_fields[name].description
        return f'"{name}" is missing; add it {_PLACES[section]}. {meaning}'
    if (name, value) == ("method", "full"):
        return 'method = "full" is not supported yet; use "lora"'
    if finding["type"] == "string_too_short":
        return f"{name} is empty; give it a value"
    schema = _SECTIONS[section].model_json_schema()["properties"][name]
    numeric = isinstance(value, str) and value[:1].isdigit() and finding["type"] in ("int_type", "float_type")
    return f"{name} must be {_allowed(schema)}, not {_shown(value)}{'; remove the quotes' * numeric}"


def _allowed(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_allowed(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return " or ".join(map(_shown, schema.get("enum") or [schema["const"]]))
    bounds = " and ".join(f"{words} {schema[bound]}" for bound, words in _BOUNDS.items() if bound in schema)
    return _KINDS[schema["type"]] + (f" ({bounds})" if bounds else "")


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)
