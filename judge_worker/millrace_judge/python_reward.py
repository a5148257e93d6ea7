"""The `python` reward: a user's function scores each attempt."""

import asyncio
from typing import TYPE_CHECKING

from millrace_judge.python.pool import RewardPool
from millrace_judge.python.process import ProcessLost, RewardProcess
from millrace_judge.scores import Score
from millrace_schemas.errors import BadInput
from millrace_schemas.messages import Group, Task, Trajectory
from millrace_schemas.reward_spec import PythonReward

if TYPE_CHECKING:  # the light client checks rewards too, and has no broker library
    from millrace_services.stage import Stage

CHECK_SECONDS = 2
UNTRUSTED = "this server does not run a job's own code; its operator can allow it with MILLRACE_TRUST_JOBS=1"


class PythonScorer:
    def __init__(self, reward: PythonReward, stage: "Stage") -> None:
        self._trusted = stage.settings.trust_jobs
        self._pool = RewardPool(reward)

    async def score(self, group: Group, attempts: list[Trajectory]) -> list[Score]:
        if not self._trusted:
            return [Score(error=UNTRUSTED) for _ in attempts]
        return await asyncio.gather(*(self._score(group.task, attempt) for attempt in attempts))

    async def close(self) -> None:
        await self._pool.close()

    async def _score(self, task: Task, attempt: Trajectory) -> Score:
        try:
            result = await self._pool.call(task, attempt)
        except (BadInput, ProcessLost) as error:
            return Score(error=str(error))
        return Score(result.value, result.error, result.reason, result.metrics)


async def check_python_reward(reward: PythonReward, field_names: set[str]) -> None:
    """Raises BadInput if no attempt could be scored. A file that is slow to import passes unchecked."""
    process = RewardProcess(reward, log_output=False)
    try:
        loaded = await asyncio.wait_for(process.start(), CHECK_SECONDS)
    except TimeoutError:
        return
    finally:
        await process.close()
    if missing := next((name for name in loaded.required_fields if name not in field_names), None):
        function = reward.function.rpartition(":")[2]
        found = ", ".join(sorted(field_names)) or "none"
        raise BadInput(
            f'{loaded.place}: {function} needs "{missing}", and no row has that column (found: {found})'
        )
