"""Which waiting groups make the next update, and what becomes of each."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from millrace_learner.advantages import is_tied, rewards_of
from millrace_schemas.job import Job
from millrace_schemas.ledger import Outcome
from millrace_schemas.messages import Group


@dataclass
class Selection:
    groups: list[Group]
    outcomes: dict[int, Outcome]

    @property
    def trainable(self) -> list[Group]:
        return [group for group in self.groups if self.outcomes[group.ticket.index] == "trained"]

    def fail_trainable(self, cause: str) -> None:
        for group in self.trainable:
            group.error = cause
            self.outcomes[group.ticket.index] = "failed"

    def metrics(self, step: int) -> dict[str, float]:
        """Over every scored attempt, tied ones too: leaving those out would hide the rise in reward."""
        attempts = [each for group in self.groups for each in group.trajectories]
        scored = [each for each in attempts if each.reward is not None]
        values: dict[str, list[float]] = defaultdict(list)
        for attempt in scored:
            logprobs = [logprob for turn in attempt.turns for logprob in turn.logprobs]
            values["length"].append(len(logprobs))
            values["entropy"] += [-logprob for logprob in logprobs]
        for attempt in [each for each in scored if not each.stand_in] or scored:
            values["reward"].append(attempt.reward or 0.0)
            for prefix, named in (("reward", attempt.parts), ("metric", attempt.metrics)):
                for name, value in named.items():
                    values[f"{prefix}/{name}"].append(value)
        values["staleness"] = [step - group.step for group in self.trainable]
        values["tied_share"] = [outcome == "tied" for outcome in self.outcomes.values()]
        return {name: fmean(each) for name, each in values.items() if each} | {
            "samples": len(attempts),
            "trained_samples": sum(len(rewards_of(group)) for group in self.trainable),
            "unscored": len(attempts) - len(scored),
        }


def outcome_of(group: Group, job: Job, max_staleness: int) -> Outcome:
    rewards = rewards_of(group)
    if group.error or len(rewards) < 2:
        return "failed"
    if is_tied(rewards):
        return "tied"
    # A policy that is not the job's own at that step comes from a history that was abandoned.
    if job.step - group.step > max_staleness or job.versions.get(group.step) != group.policy:
        return "stale"
    return "trained"


def select(waiting: list[Group], job: Job, max_staleness: int) -> Selection | None:
    """The oldest groups, up to a full batch of trainable ones or the limit. None until there are enough."""
    selection = Selection([], {})
    trainable = 0
    for group in sorted(waiting, key=lambda group: (group.step, group.ticket.index)):
        selection.groups.append(group)
        outcome = selection.outcomes[group.ticket.index] = outcome_of(group, job, max_staleness)
        trainable += outcome == "trained"
        if trainable == job.groups_per_step or len(selection.groups) == job.batch_limit(max_staleness):
            return selection
    return None
