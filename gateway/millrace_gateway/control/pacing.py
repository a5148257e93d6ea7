"""What a job's record calls for next. No I/O."""

from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.job import Job

EVALS_BEHIND = 2


def groups_to_have_issued(job: Job, train: TrainSpec) -> int:
    """Enough for the update under way and the next, and never more than the staleness bound can use."""
    ledger, size = job.ledger, job.groups_per_step
    if not size or job.training_is_over or len(job.evals_due(train.eval_every)) > EVALS_BEHIND:
        return ledger.issued
    limit = job.batch_limit(train.max_staleness)
    ahead = limit if job.phase == "probe" else max(limit, 2 * job.last_batch)
    window = min(ahead, size * (train.max_staleness + 1), limit * (job.last_step - job.step))
    return ledger.issued + max(0, window - len(ledger.pending))


def next_eval_step(job: Job, train: TrainSpec) -> int | None:
    if due := job.evals_due(train.eval_every):
        return due[0]
    last_is_due = job.kind.evaluated_on_schedule and job.training_is_over and job.evals[-1].step < job.step
    return job.step if last_is_due and job.step not in job.damaged else None


def versions_chosen_from(job: Job, train: TrainSpec) -> int:
    scheduled = (job.step - job.warmup_steps) // train.eval_every
    return job.kind.versions_chosen_from(len(job.evals) - 1, scheduled)
