"""Adding replies and an environment's own reward to an attempt's record."""

from millrace_schemas.messages import Trajectory
from millrace_schemas.replies import Reply
from millrace_schemas.reward_spec import OWN_REWARD
from millrace_services.user_code.wire import Returned

CUT_OFF = ("turns", "truncated")
NO_REWARD = "your code gave this attempt no reward; return a number, or rely on [[rewards]] alone"


def add_reply(trajectory: Trajectory, reply: Reply) -> None:
    trajectory.messages.append(reply.message)
    trajectory.turns += [reply.turn] if reply.turn else []
    trajectory.finish = reply.finish
    trajectory.error = trajectory.error or reply.error


def add_own_reward(trajectory: Trajectory, returned: Returned) -> None:
    """Rewards add up over the steps; of a metric or a reason, the last one stands."""
    if returned.value is not None:
        trajectory.parts[OWN_REWARD] = trajectory.parts.get(OWN_REWARD, 0.0) + returned.value
    if returned.reason:
        trajectory.reasons[OWN_REWARD] = returned.reason
    trajectory.metrics |= returned.metrics
    trajectory.error = trajectory.error or returned.error


def settle_own_rewards(attempts: list[Trajectory], expected: bool) -> None:
    """Deals with attempts that got no reward from code that gives one, or is `expected` to.

    One that we cut off ranks last: were it left out, never finishing would cost the model nothing.
    """
    given = [each.parts[OWN_REWARD] for each in attempts if OWN_REWARD in each.parts]
    for attempt in attempts if given or expected else ():
        if attempt.error or OWN_REWARD in attempt.parts:
            continue
        # Code may well fail on a reply that ran out of tokens; if it never succeeds, though, it has a bug.
        raised = attempt.reasons.get(OWN_REWARD) if attempt.finish == "length" else None
        if attempt.finish in CUT_OFF or (raised and given):
            attempt.parts[OWN_REWARD] = min([0.0, *given])
        else:
            attempt.error = raised or NO_REWARD
