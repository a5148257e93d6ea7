"""The next batch's gradient, begun while the last step is still being saved."""

import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.loop.compute import Compute
from millrace_learner.steps.batching import Selection, select
from millrace_learner.steps.commit import Commit
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group
from millrace_schemas.records.job import Job

if TYPE_CHECKING:
    from millrace_learner.training.trainer import Trainer


class Prefetch:
    """Only a guess at the next batch. The trainer discards the gradient if it is then given another."""

    def __init__(self, compute: Compute, train: TrainSpec) -> None:
        self._compute, self._train = compute, train
        self._indexes: set[int] = set()
        self._seconds: Future[float] | None = None

    def begin(self, trainer: "Trainer", job: Job, saving: Commit, waiting: list[Group]) -> bool:
        """False where no batch is ready. It changes `job`, so give it a record of its own."""
        if job.ledger.pending.issuperset(saving.selection.outcomes):
            saving.apply(job, self._train)
        if not job.active or job.training_is_over or job.phase == "probe":
            return False
        pending = [group for group in waiting if group.ticket.index in job.ledger.pending]
        selection = select(pending, job, self._train.max_staleness)
        if not selection or not (examples := examples_of(selection.trainable, self._train)):
            return False

        def accumulate() -> float:
            started = time.monotonic()
            trainer.begin(examples, selection.phase_in(job))
            return time.monotonic() - started

        self._indexes, self._seconds = set(selection.outcomes), self._compute.queue(accumulate)
        return True

    def select(self, waiting: list[Group], job: Job) -> Selection | None:
        """Keeps to the batch that was begun, even where older groups have arrived since."""
        begun = [group for group in waiting if group.ticket.index in self._indexes]
        bound = self._train.max_staleness
        return select(begun, job, bound) or select(waiting, job, bound)

    def finish(self) -> float:
        """On the computing thread, where it has had its turn. Gives its seconds, or raises its error."""
        seconds, self._seconds, self._indexes = self._seconds, None, set()
        return seconds.result(0) if seconds else 0.0
