"""The `string_check` reward, with the operations of OpenAI's grader of that name."""

from collections.abc import Callable

from millrace_judge.graders.reference import reference_text
from millrace_judge.scores import Score
from millrace_schemas.messages import Task, Trajectory
from millrace_schemas.reward_spec import StringCheck

OPERATIONS: dict[str, Callable[[str, str], bool]] = {
    "eq": lambda reply, reference: reply == reference,
    "ne": lambda reply, reference: reply != reference,
    "like": lambda reply, reference: reference in reply,
    "ilike": lambda reply, reference: reference.casefold() in reply.casefold(),
}


def string_check(reward: StringCheck, task: Task, attempt: Trajectory) -> Score:
    return Score(
        float(OPERATIONS[reward.operation](attempt.completion.strip(), reference_text(reward, task)))
    )
