"""One pass over the held-out tasks."""

from collections import defaultdict
from statistics import fmean, stdev

from millrace_schemas.job import Evaluation, Job, Sample
from millrace_schemas.messages import Group, Ticket, nearly_all_failed

IN_FLIGHT = 96
ENOUGH_TO_GIVE_UP = 24
SAMPLE_CHARACTERS = 600


class EvaluationRun:
    """Lives in the scheduler's memory: after a restart the evaluation is simply run again."""

    def __init__(self, job: str, step: int, count: int) -> None:
        self.step = step
        self._job, self._count, self._issued = job, count, 0
        self._awaited: set[int] = set()
        self._results: list[Group] = []

    @property
    def awaited(self) -> list[Ticket]:
        return [Ticket(self._job, index, self.step) for index in sorted(self._awaited)]

    @property
    def received(self) -> int:
        return len(self._results)

    @property
    def complete(self) -> bool:
        return self.received == self._count

    def issue(self) -> list[Ticket]:
        """Refills in bulk, which the engine batches better than a trickle."""
        if len(self._awaited) > IN_FLIGHT // 2:
            return []
        indexes = range(self._issued, min(self._count, self.received + IN_FLIGHT))
        self._issued += len(indexes)
        self._awaited.update(indexes)
        return [Ticket(self._job, index, self.step) for index in indexes]

    def receive(self, group: Group) -> None:
        if group.ticket.eval_step == self.step and group.ticket.index in self._awaited:
            self._awaited.remove(group.ticket.index)
            for attempt in group.trajectories:
                attempt.turns = []
            self._results.append(group)

    def failure(self) -> str | None:
        if self.complete:
            return nearly_all_failed(self._results)
        # Failures come back first, so an early verdict rests on fixed tasks, not on the quickest ones.
        first = [each for each in self._results if each.ticket.index < ENOUGH_TO_GIVE_UP]
        hopeless = len(first) == ENOUGH_TO_GIVE_UP and all(each.cause for each in self._results)
        return nearly_all_failed(self._results) if hopeless else None

    def record(self, job: Job) -> None:
        if job.evals and job.evals[-1].step >= self.step:
            return
        job.evals.append(self.result())
        scored = [group for group in self._results if not group.cause]
        shown = min(scored, key=lambda group: group.ticket.index)
        first = shown.task.messages[0]
        job.samples["after" if self.step else "before"] = Sample(
            system=(first.get("content") or "")[:SAMPLE_CHARACTERS] if first["role"] == "system" else None,
            prompt=(shown.task.messages[-1].get("content") or "")[:SAMPLE_CHARACTERS],
            completion=shown.trajectories[0].completion[:SAMPLE_CHARACTERS],
            reward=shown.trajectories[0].reward,
        )
        for group in self._results:
            job.judge_usage.add(group.judge_usage)

    def result(self) -> Evaluation:
        attempts = [each for group in self._results if not group.cause for each in group.trajectories]
        rewards = [each.reward for each in attempts if each.reward is not None]
        parts = defaultdict(list)
        for attempt in attempts:
            for name, value in attempt.parts.items():
                parts[name].append(value)
        return Evaluation(
            step=self.step,
            reward=fmean(rewards),
            count=len(rewards),
            stderr=stdev(rewards) / len(rewards) ** 0.5 if len(rewards) > 1 else 0.0,
            unscored=self._count - len(rewards),
            parts={name: fmean(values) for name, values in parts.items()},
        )
