"""When a job warms up on demonstrations, and when it goes on to RL. No I/O."""

from typing import NamedTuple

from millrace_learner.steps.batching import Selection
from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Group
from millrace_schemas.records.job import Job
from millrace_schemas.records.job_progress import Phase
from millrace_services.rewards.advantages import is_tied, rewards_of
from millrace_services.rewards.bounds import reward_bounds

ROUND_STEPS = 20
FULL_MARKS = 1.0  # by custom, where the range of the rewards is not known
SIGNAL_TO_SKIP = 0.25
SIGNAL_TO_END = 0.5  # higher: once it has begun, warming up is far cheaper than sampling tied groups


class Turning(NamedTuple):
    phase: Phase
    reason: str = ""  # for the user, where there is something to say
    steps: int = 0  # of the round of warm-up that begins


def after_probe(probe: Selection, job: Job) -> Turning | None:
    """None where no group was scored, which says nothing about the model."""
    scored = [group for group in probe.groups if probe.outcomes[group.ticket.index] in ("tied", "trained")]
    if not scored:
        return None
    # That some trajectories fail, while the rest tie, does not show that the model can do the task.
    tied = [group for group in scored if is_tied(rewards_of(group) or [0.0])]
    environments = JobSpec.model_validate(job.spec).scored if job.kind.runs_on_server else []
    bounds = {each.name: reward_bounds(each) for each in environments}
    signals = len(scored) - len(tied)
    solved = sum(_is_solved(group, scored, bounds.get(group.task.environment, ())) for group in tied)
    found = f"{signals} of {len(scored)} groups carry a signal" + f", {solved} are solved" * bool(solved)
    if signals + solved >= len(scored) * (SIGNAL_TO_END if job.warmup_steps else SIGNAL_TO_SKIP):
        return Turning("rl", f"{found}, so RL begins")
    return Turning("warmup", f"only {found}, so the model warms up for {ROUND_STEPS} steps", ROUND_STEPS)


def _is_solved(tied: Group, probe: list[Group], bounds: tuple[float, ...]) -> bool:
    """A tie at the best reward. Where that may be only partial credit, warming up is the safer guess."""
    peers = [group for group in probe if group.task.environment == tied.task.environment]
    seen = [reward for group in peers for reward in rewards_of(group)]
    if not (rewards := rewards_of(tied)) or not is_tied([*rewards, max(seen)]):
        return False
    if bounds:
        return is_tied([max(seen), bounds[1]])
    return max(seen) == FULL_MARKS or (max(seen) > FULL_MARKS and not is_tied(seen))


def after_warmup_step(job: Job, train: TrainSpec) -> Turning | None:
    """`job` is as it was before the step."""
    made = job.warmup_steps + 1
    if made >= train.most_warmup_steps:
        return Turning("rl", f"the warm-up has had its {made} steps, so RL begins")
    if made >= job.warmup_planned:
        return Turning("probe")
    return None
