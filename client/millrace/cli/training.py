"""`init`, `check`, `data show` and `train`: from files to a job."""

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from millrace.cli.connection import connect, route
from millrace.cli.output import result, say

if TYPE_CHECKING:
    from millrace.files.tasks import TaskSets
    from millrace.gateway_client import GatewayClient
    from millrace_schemas.job_spec import JobSpec

JobFile = Annotated[Path, typer.Argument(metavar="JOB.toml", help="The job file.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return at once; the job goes on.")]
data = typer.Typer(help="Look at data files.", no_args_is_help=True)


def init(folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path()) -> None:
    """Write an example job, with its data and reward, that trains as it stands."""
    from millrace.example import write_example

    job_file = write_example(folder)
    result(
        {"job_file": str(job_file)},
        f"Wrote {job_file}\n\nNext\n  millrace train {shlex.quote(str(job_file))}",
    )


def check(job_file: JobFile) -> None:
    """Check a job file, its data and its rewards, without training."""
    spec, tasks = _load(job_file)
    first = tasks.train[0]
    prompt = "\n".join(f"  {each['role']}: {each.get('content') or ''}"[:600] for each in first.messages)
    summary = {
        "spec": spec.model_dump(),
        "train": len(tasks.train),
        "eval": len(tasks.eval),
        "notes": tasks.notes,
    }
    result(summary, f"{job_file} is valid: {_counts(tasks)}.\nThe model will see ({first.origin}):\n{prompt}")


@data.command("show")
def show_data(file: Annotated[str, typer.Argument(help="A path or URL.")]) -> None:
    """Print a file's rows as Millrace reads them, a JSON object a line."""
    from millrace.files.rows import read_rows

    for row in read_rows(file):
        print(json.dumps(row.fields))


def train(job_file: JobFile, detach: Detach = False) -> None:
    """Run a job, with live progress. Ctrl-C pauses it."""
    spec, tasks = _load(job_file)
    say(f"Training {spec.name} from {spec.base_model}: {_counts(tasks)}")
    with connect() as gateway:
        uploaded = {"train_tasks": gateway.upload(tasks.train), "eval_tasks": gateway.upload(tasks.eval)}
        del tasks
        attend(gateway, gateway.post(route("jobs"), {"spec": spec.model_dump(), **uploaded}), detach)


def attend(gateway: "GatewayClient", job: dict[str, Any], detach: bool) -> None:
    from millrace.cli.progress import watch
    from millrace.stack.session import keep_stack_for
    from millrace_services.settings import Settings

    if detach:
        keep_stack_for(Settings.from_env(), job["id"])
        result(job, f"{job['id']} is {job['status']}\n\nNext\n  millrace jobs logs {job['id']} --follow")
    else:
        say(f"Job {job['id']}")
        watch(gateway, job)


def _load(job_file: Path) -> tuple["JobSpec", "TaskSets"]:
    import asyncio

    from millrace.files.job_file import load_job
    from millrace.files.tasks import load_tasks
    from millrace_judge.python_reward import check_python_reward
    from millrace_schemas.reward_spec import PythonReward

    spec = load_job(job_file)
    tasks = load_tasks(spec)
    for reward in spec.rewards:
        if isinstance(reward, PythonReward) and not os.environ.get("MILLRACE_URL"):
            asyncio.run(check_python_reward(reward, tasks.field_names))
    for note in tasks.notes:
        say(f"note: {note}")
    return spec, tasks


def _counts(tasks: "TaskSets") -> str:
    return f"{len(tasks.train)} training tasks, {len(tasks.eval)} held out"
