"""A job file as commands take it: read, with its data, and its code tried."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from millrace.cli.shared.output import say

if TYPE_CHECKING:
    from millrace.files.overrides import Override
    from millrace.files.tasks import TaskSets
    from millrace_schemas.config.job import EnvironmentSpec, JobSpec

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", help="The file's encoding, such as cp1252, if it is not UTF-8.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="In place of the file's, as in train.steps=40."),
]
SweepOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="In place of the file's. A list makes a sweep, as in train.learning_rate=1e-4,2e-4.",
    ),
]


def load_spec(job_file: Path, sets: Sequence[str] | None = None) -> "JobSpec":
    from millrace.files.job_file import load_job
    from millrace.files.overrides import parse_overrides

    return load_job(job_file, parse_overrides(sets))


def load_runs(job_file: Path, sets: Sequence[str] | None) -> tuple[list[str], dict[str, list[Any]]]:
    """Validates every run. Gives the `--set` of one whose tasks suit them all, and the values that vary."""
    from millrace.files.job_file import load_job
    from millrace.files.overrides import parse_runs
    from millrace_schemas.config.sweeps import check_comparable

    runs = parse_runs(sets)
    if len(runs) == 1:
        return list(sets or ()), {}
    specs = [load_job(job_file, each) for each in runs]
    check_comparable(specs)
    columns: list[list[Override]] = [list(dict.fromkeys(each)) for each in zip(*runs, strict=True)]
    vary = {str(each[0].key[1]): [one.value for one in each] for each in columns if len(each) > 1}
    # Without a warm-up, demonstrations are not read, and vLLM takes no larger adapter than it is planned for.
    needs = [(bool(each.train.warmup), each.train.lora_rank) for each in specs]
    return [each.argument for each in runs[needs.index(max(needs))]], vary


def load_checked(job_file: Path, sets: Sequence[str] | None = None) -> tuple["JobSpec", "TaskSets"]:
    from millrace.files.tasks import load_tasks

    spec = load_spec(job_file, sets)
    tasks = load_tasks(spec)
    for environment in spec.scored:
        names = tasks.field_names[environment.name]
        # What the metadata of live traffic will hold is not known yet.
        asyncio.run(_try_code(environment, None if spec.traffic and not names else names))
    for note in tasks.notes:
        say(f"note: {note}")
    return spec, tasks


async def _try_code(environment: "EnvironmentSpec", field_names: set[str] | None) -> None:
    from millrace_judge.python_reward import reward_program
    from millrace_rollout.environments.program import agent_program
    from millrace_schemas.config.rewards import PythonReward
    from millrace_services.process.waiting import all_of
    from millrace_services.user_code.process import check_program

    rewards = [reward_program(each) for each in environment.rewards if isinstance(each, PythonReward)]
    await all_of(check_program(each, field_names) for each in (*rewards, agent_program(environment)) if each)
    if environment.mcp_servers:
        from millrace_rollout.mcp.tools import tools_of

        tools = await tools_of(environment.mcp_servers)
        say(f"Tools: {', '.join(each['function']['name'] for each in tools)}")
