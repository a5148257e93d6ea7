"""The `json_schema` reward.

A schema's patterns and references can take for ever, and only a process can be stopped in the middle of a
regular expression. So the check runs as a Python reward does.
"""

from dataclasses import replace
from pathlib import Path

from millrace_judge.python_reward import PythonScorer
from millrace_judge.scores import Score
from millrace_judge.venue import Venue
from millrace_schemas.messages import Group, Task, Trajectory
from millrace_schemas.reward_spec import JsonSchemaReward, PythonReward

CHECK = f"{Path(__file__).with_name('json_schema_check.py')}:fits_schema"
CHECK_SECONDS = 5.0


class JsonSchemaScorer:
    def __init__(self, reward: JsonSchemaReward, venue: Venue) -> None:
        self._arguments = {"schema": reward.definition, "allow_code_fence": reward.allow_code_fence}
        check = PythonReward(type="python", function=CHECK, timeout=CHECK_SECONDS)
        self._scorer = PythonScorer(check, replace(venue, trusted=True))  # the code is ours, not the job's

    async def score(self, group: Group, attempts: list[Trajectory]) -> list[Score]:
        task = Task(messages=[], fields=self._arguments)
        return await self._scorer.score(Group(ticket=group.ticket, task=task), attempts)

    async def close(self) -> None:
        await self._scorer.close()
