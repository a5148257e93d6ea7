"""What a model's attempts come to. No I/O."""

from collections import Counter, defaultdict
from statistics import fmean, median

from msgspec import Struct

from millrace.comparison.candidates import Candidate
from millrace.comparison.intervals import Estimate, estimate, paired_difference, percentile, weighted
from millrace.comparison.measuring import Measured
from millrace_schemas.messages import JudgeUsage


class TaskResult(Struct):
    origin: str
    environment: str
    reward: float | None
    completion: str
    seconds: float | None
    error: str | None


class Summary(Struct, kw_only=True):
    label: str
    model: str
    quality: Estimate | None
    difference: Estimate | None  # from the first model
    environments: dict[str, Estimate | None]
    parts: dict[str, float]
    unscored: int
    causes: dict[str, int]  # commonest first
    cut_off: int
    judge_usage: JudgeUsage
    # Of the attempts that ran to their end.
    median_seconds: float | None = None
    p95_seconds: float | None = None
    prompt_tokens_per_task: float | None = None
    completion_tokens_per_task: float | None = None
    cost_per_1000_tasks: float | None = None
    attempts: list[TaskResult]


def summarize(
    candidate: Candidate, results: list[Measured], baseline: list[Measured] | None, weights: dict[str, float]
) -> Summary:
    """As in training, each environment's mean counts by its weight, however many tasks it has."""
    environments = {name: estimate(_rewards(results, name)) for name in weights}
    differences = [
        (paired_difference(_pairs(results, baseline or [], name)), weights[name]) for name in weights
    ]
    attempts = [_task_result(each) for each in results]
    causes = Counter(each.error for each in attempts if each.error)
    summary = Summary(
        label=candidate.label,
        model=candidate.model,
        quality=weighted([(environments[name], weights[name]) for name in weights]),
        difference=weighted(differences),
        environments={name: quality for name, quality in environments.items() if name},
        parts=_parts(results),
        unscored=causes.total(),
        causes=dict(causes.most_common()),
        cut_off=sum(attempt.finish != "stop" for each in results for attempt in each.group.trajectories),
        judge_usage=JudgeUsage(),
        attempts=attempts,
    )
    for each in results:
        summary.judge_usage.add(each.group.judge_usage)
    _add_time_and_cost(summary, candidate, results)
    return summary


def _rewards(results: list[Measured], environment: str) -> list[float]:
    return [
        each.reward
        for each in results
        if each.reward is not None and each.group.task.environment == environment
    ]


def _pairs(results: list[Measured], baseline: list[Measured], environment: str) -> list[tuple[float, float]]:
    return [
        (own.reward, other.reward)
        for own, other in zip(results, baseline, strict=False)
        if own.reward is not None and other.reward is not None and own.group.task.environment == environment
    ]


def _parts(results: list[Measured]) -> dict[str, float]:
    values = defaultdict(list)
    for group in (each.group for each in results if each.reward is not None):
        for label, value in group.trajectories[0].parts.items():
            values[f"{group.task.environment}/{label}".removeprefix("/")].append(value)
    return {name: fmean(each) for name, each in values.items()}


def _task_result(measured: Measured) -> TaskResult:
    group, task = measured.group, measured.group.task
    completion = group.trajectories[0].completion if group.trajectories else ""
    error = group.cause and group.cause.removeprefix(f"{task.origin}: ")  # so that equal causes count as one
    return TaskResult(task.origin, task.environment, measured.reward, completion, measured.seconds, error)


def _add_time_and_cost(summary: Summary, candidate: Candidate, results: list[Measured]) -> None:
    seconds = [each.seconds for each in results if each.seconds is not None]
    if not seconds:
        return
    summary.median_seconds, summary.p95_seconds = median(seconds), percentile(seconds, 0.95)
    ended = [each for each in results if each.seconds is not None]
    prompt = fmean(each.prompt_tokens for each in ended)
    completion = fmean(each.completion_tokens for each in ended)
    if not prompt:  # the endpoint reports no usage, which does not make it free
        return
    summary.prompt_tokens_per_task, summary.completion_tokens_per_task = prompt, completion
    if price := candidate.price:
        summary.cost_per_1000_tasks = (prompt * price.prompt + completion * price.completion) / 1000
