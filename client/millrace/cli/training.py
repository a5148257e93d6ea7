"""`check`, `data show` and `train`: from files to a job."""

import json
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from millrace.cli.connection import connect, route
from millrace.cli.job_files import JobFile, load_checked
from millrace.cli.output import result, say
from millrace.cli.running import leave_runner_behind, remember_job_file, runner_while_attending

if TYPE_CHECKING:
    from millrace.files.tasks import TaskSets
    from millrace.gateway_client import GatewayClient

Detach = Annotated[bool, typer.Option("--detach", help="Return at once; the job goes on.")]
data = typer.Typer(help="Look at data files.", no_args_is_help=True)


def check(job_file: JobFile) -> None:
    """Check a job file, its data and its rewards, without training."""
    spec, tasks = load_checked(job_file)
    first = tasks.train[0]
    prompt = "\n".join(f"  {each['role']}: {each.get('content') or ''}"[:600] for each in first.messages)
    prompt = prompt or "  what your code sends"
    summary = {
        "spec": spec.model_dump(),
        "train": len(tasks.train),
        "eval": len(tasks.eval),
        "demonstrations": len(tasks.demonstrations),
        "notes": tasks.notes,
    }
    result(
        summary,
        f"{job_file} is valid: {_counts(tasks)}.\nThe model will see ({first.origin}):\n{prompt}",
    )


@data.command("show")
def show_data(file: Annotated[str, typer.Argument(help="A path or URL.")]) -> None:
    """Print a file's rows as Millrace reads them, a JSON object a line."""
    from millrace.files.rows import read_rows

    for row in read_rows(file):
        print(json.dumps(row.fields))


def train(job_file: JobFile, detach: Detach = False) -> None:
    """Run a job, with live progress. Ctrl-C pauses it."""
    spec, tasks = load_checked(job_file)
    say(f"Training {spec.name} from {spec.base_model}: {_counts(tasks)}")
    keeps_code = bool(os.environ.get("MILLRACE_URL") and spec.own_work)
    with connect() as gateway:
        request = {
            "spec": spec.outline() if keeps_code else spec.model_dump(),
            "source": "runner" if keeps_code else "workers",
            "train_tasks": gateway.upload(tasks.train),
            "eval_tasks": gateway.upload(tasks.eval),
            "demonstrations": gateway.upload(tasks.demonstrations) if tasks.demonstrations else None,
        }
        del tasks
        job = gateway.post(route("jobs"), request)
        if keeps_code:
            remember_job_file(job["id"], job_file)
            say("Your tools, code and secrets stay on this machine; the server samples and trains.")
        attend(gateway, job, detach)


def attend(gateway: "GatewayClient", job: dict[str, Any], detach: bool) -> None:
    from millrace.cli.progress import watch
    from millrace.stack.session import keep_stack_for
    from millrace_services.settings import Settings

    if detach:
        keep_stack_for(Settings.from_env(), job["id"])
        leave_runner_behind(job)
        result(job, f"{job['id']} is {job['status']}\n\nNext\n  millrace jobs logs {job['id']} --follow")
    else:
        say(f"Job {job['id']}")
        with runner_while_attending(gateway, job):
            watch(gateway, job)


def _counts(tasks: "TaskSets") -> str:
    shown = f", {len(tasks.demonstrations)} demonstrations" * bool(tasks.demonstrations)
    return f"{len(tasks.train)} training tasks, {len(tasks.eval)} held out{shown}"
