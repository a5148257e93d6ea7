"""`check`, `data show` and `train`: from files to a job."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from millrace.cli.events.hooks import hook_requests, note_rows_left_behind, register_hooks
from millrace.cli.jobs.running import Detach, attend, check_sets_can_be_kept, job_request, remember_job_file
from millrace.cli.jobs.sweeping import attend_sweep
from millrace.cli.shared.connection import connect, given, route
from millrace.cli.shared.job_files import EncodingOption, JobFile, SweepOption, load_checked, load_runs
from millrace.cli.shared.output import as_json, result, say
from millrace.comparison.candidates import Price, parse_price
from millrace.files.rows import encoding_option, read_rows
from millrace_schemas.config.capture import capture_state
from millrace_schemas.errors import BadInput
from millrace_services.placement.gpus import named_gpus
from millrace_services.process.settings import Settings

if TYPE_CHECKING:
    from millrace.files.tasks import TaskSets
    from millrace_schemas.config.job import JobSpec

data = typer.Typer(help="Look at data files.", no_args_is_help=True)


def check(
    job_file: JobFile,
    gpus: Annotated[str | None, typer.Option(metavar="8xH100", help="Also plan it for these GPUs.")] = None,
    sample: Annotated[
        bool,
        typer.Option("--sample", help="Also make a few real steps, and estimate the whole job from them."),
    ] = False,
    judge_price: Annotated[
        str | None, typer.Option(metavar="IN/OUT", help="With --sample: the price of a million tokens.")
    ] = None,
    sets: SweepOption = None,
) -> None:
    """Check a job file, its data and its rewards. Only --sample loads a model or calls a judge."""
    from millrace.files.tasks import load_judge_pairs

    price = _judge_price(judge_price, sample)
    cards = None if gpus is None else named_gpus(gpus, Settings.from_env())
    sets, vary = load_runs(job_file, sets)
    if vary and sample:
        raise BadInput("--sample estimates one job; give --set one of the sweep's values")
    spec, tasks = load_checked(job_file, sets)
    load_judge_pairs(spec)
    text = f"{job_file} is valid: {_counts(spec, tasks)}."
    for first in (tasks.train or tasks.eval)[:1]:
        prompt = "\n".join(f"  {each['role']}: {each.get('content') or ''}"[:600] for each in first.messages)
        text += f"\nThe model will see ({first.origin}):\n{prompt or '  what your code sends'}"
    summary = {
        "spec": spec.model_dump(),
        "train": len(tasks.train),
        "eval": len(tasks.eval),
        "demonstrations": len(tasks.demonstrations),
        "notes": tasks.notes,
    }
    passed = True
    if cards:
        from millrace.cli.jobs.placement import describe_placement

        placement, lines = describe_placement(spec, cards)
        summary["placement"], text, passed = placement, f"{text}\n\n{lines}", placement["fits"]
    if sample:
        from millrace.cli.jobs.sample.findings import findings_of
        from millrace.cli.jobs.sample.run import run_sample
        from millrace.cli.jobs.sample.text import findings_text

        can_imitate = bool(tasks.demonstrations or spec.teacher)
        found = findings_of(run_sample(spec, tasks), spec, len(tasks.eval), can_imitate, price)
        summary["sample"], text = msgspec.to_builtins(found), f"{text}\n\n{findings_text(found, spec)}"
        passed = passed and not found.problem
    result(summary, text)
    if not (sample or spec.traffic or as_json.get()):
        say("--sample also shows the spread of rewards, and estimates time, memory and judge spend.")
    if not passed:
        raise typer.Exit(1)


def _judge_price(text: str | None, sample: bool) -> Price | None:
    if text is not None and not sample:
        raise BadInput("--judge-price needs --sample, which counts the judges' tokens")
    try:
        return None if text is None else parse_price(text)
    except ValueError:
        raise BadInput(
            "--judge-price takes the price of a million tokens in and out, as in 0.15/0.60"
        ) from None


@data.command("show")
def show_data(
    file: Annotated[str, typer.Argument(help="A path or URL.")], encoding: EncodingOption = None
) -> None:
    """Print a file's rows as Millrace reads them, a JSON object a line."""
    for row in read_rows(file, encoding_option(encoding)):
        print(json.dumps(row.fields))


def train(job_file: JobFile, detach: Detach = False, sets: SweepOption = None) -> None:
    """Run a job, with live progress. Ctrl-C pauses it."""
    train_file(job_file, sets, detach)


def train_file(
    job_file: Path, sets: list[str] | None, detach: bool, fork: dict[str, Any] | None = None
) -> None:
    sets, vary = load_runs(job_file, sets)
    spec, tasks = load_checked(job_file, sets)
    if spec.train.fits_a_judge and spec.rewards:
        raise BadInput(f"{job_file} fits a judge to its rewards' verdicts; run it with `millrace judge fit`")
    if spec.triggers and (fork or vary):
        say("note: [[triggers]] are left out, so that the hooks stay with the model that they have")
        spec.triggers = []
    start_job(job_file, sets, spec, tasks, detach, given(fork=fork, vary=vary or None))


def start_job(
    job_file: Path,
    sets: list[str],
    spec: "JobSpec",
    tasks: "TaskSets",
    detach: bool,
    more: dict[str, Any] | None = None,
) -> None:
    """`more` goes into the request, and with `vary` makes it one for a sweep."""
    from millrace.files.tasks import load_judge_pairs
    from millrace.stack.gpus import plan_stack_for

    keeps_code = bool(os.environ.get("MILLRACE_URL") and spec.own_work)
    if keeps_code:
        check_sets_can_be_kept(spec, sets)
    hooks, pairs = hook_requests(spec), load_judge_pairs(spec)
    say(f"Training {spec.name} from {spec.base_model}: {_counts(spec, tasks)}")
    for warning in plan_stack_for(Settings.from_env(), spec):
        say(f"warning: {warning}")
    with connect() as gateway:
        request = job_request(gateway, spec, tasks, keeps_code) | (more or {})
        if spec.checks_judges:
            request |= {"checks_judges": True, "judge_pairs": gateway.upload(pairs) if pairs else None}
        del tasks, pairs
        if keeps_code:
            say("Your tools, code and secrets stay on this machine; the server samples and trains.")
        if "vary" in request:
            request["spec"]["train"] = spec.train.model_dump(exclude_unset=True)  # defaults differ by run
            sweep = gateway.post(route("sweeps"), request)
            for run in sweep["runs"] if keeps_code else ():
                remember_job_file(run["job"], job_file, sets)  # a runner takes [train] from its job
            attend_sweep(gateway, sweep, detach)
            return
        if not spec.traffic:
            note_rows_left_behind(gateway, spec.name)
        job = gateway.post(route("jobs"), request)
        register_hooks(gateway, hooks, job)
        if spec.traffic:
            name = spec.traffic_of
            say(capture_state(name, gateway.get(route("models", name, "capture"))))
            say(f'Send calls to {gateway.url}/v1 with model "{name}", and ratings to /v1/feedback.')
        if keeps_code:
            remember_job_file(job["id"], job_file, sets)
        attend(gateway, job, detach)


def _counts(spec: "JobSpec", tasks: "TaskSets") -> str:
    counts = {
        "training tasks": tasks.train,
        "held out": tasks.eval,
        "demonstrations": tasks.demonstrations,
        "guard tasks": tasks.guards,
    }
    sources = ["its live traffic"] * bool(spec.traffic)
    return ", ".join(sources + [f"{len(each)} {name}" for name, each in counts.items() if each])
