"""Creating a job, changing its status, and showing it."""

import secrets
from pathlib import Path

import msgspec

from millrace_gateway.registry import Registry
from millrace_gateway.task_sets import TaskSet
from millrace_schemas.api import EvaluationView, GroupCounts, JobRequest, JobView
from millrace_schemas.errors import BadInput
from millrace_schemas.job import Job, Status
from millrace_schemas.job_spec import JobSpec
from millrace_schemas.messages import Event, Policy
from millrace_schemas.names import names_a_version
from millrace_schemas.reward_spec import PythonReward
from millrace_services.chat import chat_format
from millrace_services.stage import Stage


async def create_job(stage: Stage, request: JobRequest) -> Job:
    spec, registry = request.spec, Registry(stage)
    if not stage.settings.trust_jobs and (wish := _needs_trust(spec)):
        raise BadInput(f"this server does not let jobs {wish}; its operator can set MILLRACE_TRUST_JOBS=1")
    for tasks in (request.train_tasks, request.eval_tasks):
        await TaskSet.open(stage.blobs, tasks)
    start = Policy(spec.base_model)
    if names_a_version(spec.base_model):
        parent = await registry.resolve(spec.base_model)
        await registry.pin(parent)
        start = parent.policy
    for model in (start.base_model, *_served_judges(spec)):
        await chat_format(model)  # a misspelt name is refused now, not minutes into the job
    id = f"job-{secrets.token_hex(5)}"
    job = Job(
        id=id,
        name=spec.name,
        spec=spec.model_dump(),
        train_tasks=request.train_tasks,
        eval_tasks=request.eval_tasks,
        first_version=await registry.reserve(spec.name, id, spec.train.steps),
        versions={0: start},
    )
    await stage.state.jobs.put(id, job)
    return job


async def move_job(stage: Stage, id: str, status: Status) -> Job:
    """What a user asks for. Asking twice is harmless."""

    def move(job: Job) -> None:
        if not (status == "queued" and job.active):
            job.move(status)

    job = await stage.state.jobs.change(id, move)
    if not job.ended:  # the scheduler reports an ending, once it has tidied up
        await stage.bus.emit(id, status_event(job))
    return job


def status_event(job: Job) -> Event:
    message = f"{job.status}: {job.error}" if job.error else job.status
    return Event(kind="status", message=message, data={"status": job.status})


def job_view(job: Job) -> JobView:
    plain = msgspec.to_builtins
    return JobView(
        id=job.id,
        name=job.name,
        base_model=job.spec["base_model"],
        status=job.status,
        step=job.step,
        steps=job.spec["train"]["steps"],
        waiting_for=job.waiting_for,
        error=job.error,
        stopped_early=job.early_stop.reason if job.early_stop else None,
        version=job.version_name(job.step),
        best_version=None if job.best_step is None else job.version_name(job.best_step),
        evals=[EvaluationView(**plain(each), version=job.version_name(each.step)) for each in job.evals],
        samples=plain(job.samples),
        groups=GroupCounts(**plain(job.ledger) | {"pending": len(job.ledger.pending)}),
        plan=plain(job.plan),
        judge_usage=plain(job.judge_usage),
        created_at=job.created_at,
        finished_at=job.finished_at,
    )


def _served_judges(spec: JobSpec) -> list[str]:
    return [each.model for each in spec.rewards if not isinstance(each, PythonReward) and not each.base_url]


def _needs_trust(spec: JobSpec) -> str | None:
    for reward in spec.rewards:
        if isinstance(reward, PythonReward):
            return "run Python rewards"
        if reward.base_url:
            return "call a judge at base_url"
    for model in (spec.base_model, *_served_judges(spec)):
        if model.startswith(("/", ".", "~")) or model.count("/") > 1 or Path(model[:200]).exists():
            return "load a model from its own folders"
    return None
