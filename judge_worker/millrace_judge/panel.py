"""An environment's rewards, sitting together on each of its groups."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from millrace_judge.python_reward import PythonScorer
from millrace_judge.ruler.scorer import RulerScorer
from millrace_judge.scores import Scorer, apply_scores
from millrace_judge.venue import Venue
from millrace_schemas.messages import Group
from millrace_schemas.reward_spec import Reward

SCORERS: dict[str, Callable[[Any, Venue], Scorer]] = {
    "python": PythonScorer,
    "ruler": RulerScorer,
}


class Panel:
    def __init__(self, rewards: Sequence[Reward], venue: Venue) -> None:
        self._rewards = rewards
        self._scorers = [SCORERS[reward.type](reward, venue) for reward in rewards]

    async def score(self, group: Group) -> None:
        """Scores the group in place. What failed before it came here stays as it is."""
        attempts = [each for each in group.trajectories if each.error is None]
        if group.error or not attempts:
            return
        by_reward = await asyncio.gather(*(scorer.score(group, attempts) for scorer in self._scorers))
        for attempt, *scores in zip(attempts, *by_reward, strict=True):
            apply_scores(attempt, list(zip(self._rewards, scores, strict=True)))

    async def close(self) -> None:
        await asyncio.gather(*(scorer.close() for scorer in self._scorers))
