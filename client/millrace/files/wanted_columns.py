"""The columns that an environment's code, graders and tool servers ask for."""

from collections.abc import Iterable
from pathlib import Path

from millrace.files.columns import find_column, find_placeholder, listed
from millrace.files.python_source import field_spellings, parse_source, rollout_needs, setup_needs
from millrace_schemas.errors import BadInput
from millrace_schemas.job_spec import EnvironmentSpec
from millrace_schemas.messages import Task
from millrace_schemas.reward_spec import PythonReward
from millrace_services.templates import placeholders


class WantedColumns:
    def __init__(self, environment: EnvironmentSpec) -> None:
        self._needed = _needed(environment)
        self.reward_spellings = _spellings(
            reward.function for reward in environment.rewards if isinstance(reward, PythonReward)
        )
        code_spellings = _spellings(filter(None, [environment.code]))
        self._spellings = sorted({*self._needed, *self.reward_spellings, *code_spellings})
        self._aliases: dict[tuple[str, ...], dict[str, str]] = {}

    def fit(self, task: Task) -> None:
        """Code that asks for `Label` gets the column `label` under that name too."""
        fields, columns = task.fields, tuple(task.fields)
        if (aliases := self._aliases.get(columns)) is None:
            found = {name: find_placeholder(name, columns) for name in self._spellings}
            aliases = self._aliases[columns] = {name: column for name, column in found.items() if column}
        for name, column in aliases.items():
            fields[name] = fields[column]
        if task.tools and (tools := find_column("tools", columns)) and tools not in aliases.values():
            del fields[tools]  # often most of a row, so it travels twice only where it is asked for

    def check(self, tasks: list[Task]) -> None:
        for name, reader in self._needed.items():
            if task := next((each for each in tasks if name not in each.fields), None):
                fix = ', or set reference = "{{column}}" under [data]' if name == "reference" else ""
                raise BadInput(
                    f'{task.origin}: no column "{name}", which {reader} needs (found: {listed(task.fields)}); '
                    f"add it{fix}"
                )


def _spellings(targets: Iterable[str]) -> list[str]:
    files = {target.rpartition(":")[0] for target in targets}
    return sorted({name for file in files for name in field_spellings(parse_source(Path(file)))})


def _needed(environment: EnvironmentSpec) -> dict[str, str]:
    """The columns that no row may lack, each with words for what reads it."""
    needed = {}
    if environment.code:
        file, _, name = environment.code.rpartition(":")
        needs, reader = (setup_needs, f"{name}.setup") if environment.class_ else (rollout_needs, name)
        needed = dict.fromkeys(needs(parse_source(Path(file)), name), f"{reader} in {Path(file).name}")
        needed.pop("messages", None)  # the task's own, and never a field
    templates = {f'the reward "{reward.label}"': reward.templates for reward in environment.rewards}
    for name, server in environment.mcp_servers.items():
        templates[f'the MCP server "{name}"'] = list(server.arguments.values())
    for reader, texts in templates.items():
        needed |= {name: reader for text in texts for name in placeholders(text)}
    return needed
