"""What a job's record calls for next. No I/O."""

import math

from millrace_schemas.job import Job
from millrace_schemas.job_spec import TrainSpec

EVALS_BEHIND = 2


def training_is_over(job: Job, train: TrainSpec) -> bool:
    return job.step >= train.steps or job.early_stop is not None


def groups_to_have_issued(job: Job, train: TrainSpec) -> int:
    """Enough for the update under way and the next, and never more than the staleness bound can use."""
    ledger, size = job.ledger, job.groups_per_step
    if not size or training_is_over(job, train) or len(job.evals_due(train.eval_every)) > EVALS_BEHIND:
        return ledger.issued
    limit = job.batch_limit(train.max_staleness)
    window = min(
        max(limit, 2 * job.last_batch), size * (train.max_staleness + 1), limit * (train.steps - job.step)
    )
    return ledger.issued + max(0, window - len(ledger.pending))


def next_eval_step(job: Job, train: TrainSpec) -> int | None:
    if due := job.evals_due(train.eval_every):
        return due[0]
    return job.step if training_is_over(job, train) and job.evals[-1].step < job.step else None


def clearly_better_step(job: Job) -> int | None:
    """The best step, if its gain over step 0 is larger than the gain's standard error."""
    start, best = job.evals[0], next(each for each in job.evals if each.step == job.best_step)
    return best.step if best.reward - start.reward > math.hypot(best.stderr, start.stderr) else None
