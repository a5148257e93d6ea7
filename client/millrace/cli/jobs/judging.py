"""`millrace judge check` and `fit`."""

import asyncio
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from millrace.cli.jobs.judge_report import check_text
from millrace.cli.jobs.running import Detach
from millrace.cli.jobs.training import start_job
from millrace.cli.shared.connection import connect, fetch, route
from millrace.cli.shared.job_files import JobFile, SetOption, load_checked
from millrace.cli.shared.output import result, say
from millrace.gateway_client import GatewayClient
from millrace_schemas.errors import BadInput, NotFound
from millrace_schemas.messages.groups import Message, Task
from millrace_schemas.messages.judge_checks import JudgeCheck

if TYPE_CHECKING:
    from millrace_schemas.config.job import JobSpec

PAGE, MOST_PAGES = 1000, 10  # of the newest calls, among which the rated ones are looked for

app = typer.Typer(help="Measure a job's judges, or train one.", no_args_is_help=True)


@app.command()
def check(
    job: Annotated[
        str, typer.Argument(metavar="JOB", help="A job file, or a job's id for the check that it made.")
    ],
    labels: Annotated[str | None, typer.Option(metavar="COLUMN", help="Each row's right reply.")] = None,
    pairs: Annotated[str | None, typer.Option(metavar="FILE", help="Preference pairs.")] = None,
    against: Annotated[str | None, typer.Option(metavar="REWARD", help="Another reward's name.")] = None,
    ratings: Annotated[
        bool, typer.Option("--ratings", help="Users' ratings and corrections of the model's live replies.")
    ] = False,
    cases: Annotated[
        int | None,
        typer.Option(min=1, max=5000, help="Measure every mode on this many, even once the answer is clear."),
    ] = None,
    sets: SetOption = None,
) -> None:
    """Measure how often a job's judges put the better of two replies first."""
    sources = {"labels": labels, "pairs": pairs, "against": against, "ratings": ratings}
    given = {key: value for key, value in sources.items() if value}
    if len(given) > 1:
        raise BadInput(f"--{' and --'.join(given)} each say what to measure on; keep one")
    if job.endswith(".toml") or Path(job).exists():
        found = _measure(Path(job), sets, given, cases)
    elif given or cases or sets:
        raise BadInput("a job's id shows the check that it made; to measure again, name its job file")
    elif stored := fetch("jobs", job)["judge_check"]:
        found = msgspec.convert(stored, JudgeCheck)
    else:
        raise NotFound(f"job {job} has made no check of its judges; name its job file to make one")
    result(msgspec.to_builtins(found), check_text(found))
    if any(each.finding in ("at_chance", "unscored") for each in found.judges):
        raise typer.Exit(1)


@app.command()
def fit(
    job_file: JobFile,
    replies_from: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Whose replies the file's rewards rank. By default, base_model's."
        ),
    ] = None,
    detach: Detach = False,
    sets: SetOption = None,
) -> None:
    """Train a small judge on ratings, preferences, corrections or another judge's verdicts."""
    from millrace.comparison.verdicts import pairs_from_verdicts
    from millrace_schemas.config.judge_check import JudgeCheckSpec
    from millrace_services.datasets.shapes.spool import Spool

    spec, tasks = load_checked(job_file, sets)
    if not spec.train.fits_a_judge:
        raise BadInput(f'{job_file} trains no judge; set algorithm = "judge" under [train]')
    if replies_from and not spec.rewards:
        raise BadInput(f"--replies-from needs [[rewards]] in {job_file}, to rank the replies")
    if spec.rewards:
        model = replies_from or spec.base_model
        say(f"Ranking replies of {model} to {len(tasks.train) + len(tasks.eval)} tasks")
        with connect() as gateway:
            train, held_out = (
                Spool(Task, asyncio.run(pairs_from_verdicts(spec, each, model, gateway)))
                for each in (tasks.train, tasks.eval)
            )
        spec.rewards, tasks = [], tasks._replace(train=train, eval=held_out)
        spec.judge_check = JudgeCheckSpec()  # it may name one of those rewards
    start_job(job_file, sets or [], spec, tasks, detach)


def _measure(job_file: Path, sets: list[str] | None, given: dict[str, Any], cases: int | None) -> JudgeCheck:
    from millrace.comparison.judges import measure_judges, needs_gateway
    from millrace.files.tasks import load_judge_pairs
    from millrace_schemas.config.judge_check import JudgeCheckSpec, is_judge
    from millrace_services.rewards.judge_evidence import TASKS, drawn

    spec, task_sets = load_checked(job_file, sets)
    rewards = [reward for each in spec.mix for reward in each.rewards]
    if given:
        spec.judge_check = JudgeCheckSpec(**{key: given[key] for key in given if key != "ratings"})
    try:
        spec.judge_check.check_against(rewards, any(each.code for each in spec.mix))
    except ValueError as error:
        raise BadInput(f"--{error}") from None
    if not any(is_judge(each) and each.label != spec.judge_check.against for each in rewards):
        raise BadInput(f"{job_file} has no judge to check: none of its other rewards is a model's opinion")
    with contextlib.ExitStack() as stack:
        gateway, tasks, count = None, list[Task](), max(TASKS, 2 * (cases or 0))
        if "ratings" in given:
            tasks = _rated(gateway := stack.enter_context(connect()), spec, count)
        else:
            source, places = load_judge_pairs(spec) or task_sets.train, dict[str, list[int]]()
            for place, task in enumerate(source):
                places.setdefault(task.environment, []).append(place)
            tasks = [source[place] for each in places.values() for place in drawn(each, count)]
        if gateway is None and needs_gateway(spec, tasks):
            gateway = stack.enter_context(connect())
        return asyncio.run(measure_judges(spec, tasks, gateway, cases, say))


def _rated(gateway: GatewayClient, spec: "JobSpec", count: int) -> list[Task]:
    """The newest corrected, liked and disliked calls, and at most `count` of each."""
    from millrace_schemas.config.traffic import TrafficSpec

    good, after = (spec.traffic or TrafficSpec()).good_reward, dict[str, Any]()
    kinds: dict[tuple[bool, bool], list[Task]] = {}
    for _ in range(MOST_PAGES):
        page = gateway.get(route("models", spec.name, "traffic"), limit=PAGE, **after)
        for call in page["data"]:
            chosen, rejected = _preference(call, good)
            if (chosen or rejected) and len(
                same := kinds.setdefault((bool(chosen), bool(rejected)), [])
            ) < count:
                asked = {key: call[key] for key in ("messages", "tools")}
                own = {"fields": call["metadata"], "origin": call["id"], "environment": spec.mix[0].name}
                same.append(Task(**asked, **own, chosen=chosen, rejected=rejected))
        if page["next"] is None:
            break
        after = {"after": page["next"]}
    if (True, True) not in kinds and len(kinds) < 2:
        raise BadInput(f"{spec.name} has no corrected calls, and not both liked and disliked ones; rate some")
    return [task for same in kinds.values() for task in same]


def _preference(call: dict[str, Any], good: float) -> tuple[list[Message], list[Message]]:
    """Leaves out what was inferred from users' words, which is another model's opinion."""
    stated = {key: call[key] for key in ("reward", "correction") if key not in call.get("inferred", ())}
    if not call["reply"]:
        return [], []
    if stated.get("correction"):
        return [stated["correction"]], [call["reply"]]
    if stated.get("reward") is None:
        return [], []
    return ([call["reply"]], []) if stated["reward"] >= good else ([], [call["reply"]])
