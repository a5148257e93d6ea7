"""What one commit of the learner changes in a job's record. No I/O."""

from dataclasses import dataclass

from millrace_learner.steps.batching import Selection
from millrace_learner.steps.runaway import follow
from millrace_learner.steps.warmup import Turning
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Policy
from millrace_schemas.records.job import Job
from millrace_schemas.records.stored import Manifest
from millrace_services.storage.retention import note_optimizer, saved_optimizers, versions_to_keep


@dataclass
class Commit:
    """Settles groups. It may also begin a new phase, and make a checkpoint the current one."""

    selection: Selection
    turning: Turning | None = None
    version: tuple[Manifest, Policy] | None = None
    has_optimizer: bool = False  # the checkpoint's optimizer state is in the store already

    def apply(self, job: Job, train: TrainSpec) -> None:
        for group in self.selection.groups:
            job.ledger.settle(group.ticket.index, self.selection.outcomes[group.ticket.index])
            job.judge_usage.add(group.judge_usage)
            turns = [turn for trajectory in group.trajectories for turn in trajectory.turns]
            job.tokens += sum(len(turn.prompt_ids) + len(turn.sampled_ids) for turn in turns)
        job.note_rewards(self.selection.groups)
        job.last_batch, job.learner_starts = len(self.selection.groups), 0
        job.last_tied = {index for index, outcome in self.selection.outcomes.items() if outcome == "tied"}
        if self.version and job.phase == "warmup":
            job.warmup_steps += 1
        if self.turning:
            job.phase, job.warmup_planned = self.turning.phase, job.warmup_steps + self.turning.steps
        if self.version:
            job.optimizers = saved_optimizers(job)
            manifest, job.versions[job.step + 1] = self.version
            job.step, job.checkpoint, job.last_metrics = manifest.step, manifest.checkpoint, manifest.metrics
            if self.has_optimizer:
                note_optimizer(job, manifest.checkpoint)
            if not self.selection.imitated:
                follow(job.trends, manifest.metrics)
            keep = versions_to_keep(job, train)
            job.versions = {step: policy for step, policy in job.versions.items() if step in keep}
