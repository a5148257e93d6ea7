"""The `reward_model` reward: loads the classifier at its first group, and scores a group in one go."""

import asyncio
import importlib.util
import math
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from millrace_judge.calls import last_reply, text_with_calls
from millrace_judge.graders.clean_text import clean, folded
from millrace_judge.graders.scorer import row_error
from millrace_judge.judging.row_items import fields_for_each
from millrace_judge.reward_model.texts import Reading, fitted
from millrace_judge.scores import Score
from millrace_judge.scoring_context import ScoringContext
from millrace_schemas.config.rewards import ClassifierReward
from millrace_schemas.errors import BadInput, MillraceError
from millrace_schemas.messages.groups import Group, JudgeUsage, Message, Task, Trajectory
from millrace_schemas.messages.looping import repeated_share
from millrace_schemas.names import split_revision, with_revision
from millrace_services.process.settings import Settings
from millrace_services.rewards.classifier_head import Head

if TYPE_CHECKING:
    from millrace_judge.reward_model.classifier import Classifier

T = TypeVar("T")

NO_CHOICE = "The reply is none of the choices."
CUT_OFF = "The reply was cut off, so it gets the score of the worst finished one."
REPEAT_POWER = 4  # so that saying one phrase of a sentence twice costs more than a fact is worth
_computing = ThreadPoolExecutor(1, "reward-model")  # one pass at a time bounds the memory that passes take
_loaded: WeakValueDictionary[tuple[str, str], "Classifier"] = WeakValueDictionary()


class ClassifierScorer:
    def __init__(self, reward: ClassifierReward, scoring: ScoringContext) -> None:
        self._reward, self._scoring = reward, scoring
        self._opened: tuple[Classifier, Head] | None = None
        self._opening = asyncio.Lock()

    async def score(self, group: Group, trajectories: list[Trajectory]) -> list[Score]:
        try:
            async with self._opening:
                self._opened = self._opened or await self._open(group.ticket.job)
        except MillraceError as error:
            return [Score.failed(error)] * len(trajectories)
        scoring = _GroupScoring(self._reward, *self._opened, group.task)
        try:
            scores = await _off_the_loop(lambda: scoring.scores(trajectories))
        except BadInput as error:
            return [row_error(group.task, error)] * len(trajectories)
        group.judge_usage.add(scoring.usage)
        return scores

    async def close(self) -> None:
        self._opened = None

    async def _open(self, job: str) -> tuple["Classifier", Head]:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise BadInput("a reward_model needs torch where rewards are scored; install millrace[server]")
        from millrace_services.chat.hub import CONFIG, download_model, in_own_thread, pinned_name
        from millrace_services.chat.model_files import read_model_file

        reward, pin = self._reward, self._scoring.pin
        name = f"Commit of the reward model {reward.model:.200}"
        if not (commits := await pin(job, name, [])):
            commit = split_revision(await pinned_name(reward.model))[1]  # a folder has none
            commits = await pin(job, name, [commit] if commit else [])
        model = with_revision(split_revision(reward.model)[0], next(iter(commits), None))
        await download_model(model)
        head = Head.of(reward, await in_own_thread(read_model_file, model, CONFIG))
        return await in_own_thread(_load, model, reward.device, self._scoring.settings), head


async def _off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_computing, work)


def _load(model: str, device: str, settings: Settings) -> "Classifier":
    """Rewards and jobs that name the same commit share one copy. A folder's files may have changed."""
    from millrace_judge.reward_model.classifier import Classifier

    classifier = _loaded.get((model, device)) or Classifier(model, device, settings)
    if split_revision(model)[1]:
        _loaded[model, device] = classifier
    return classifier


class _GroupScoring:
    def __init__(self, reward: ClassifierReward, classifier: "Classifier", head: Head, task: Task) -> None:
        self._reward, self._classifier, self._head, self._task = reward, classifier, head, task
        self.usage = JudgeUsage()

    def scores(self, trajectories: list[Trajectory]) -> list[Score]:
        prompts = list(map(self._prompt, trajectories))
        fields = {each: self._task.fields | {"prompt": each} for each in prompts}
        if self._reward.choices:
            replies = [_as_a_choice(each.completion) for each in trajectories]
            picked = {prompt: self._by_choice(replies, own) for prompt, own in fields.items()}
            return [picked[prompt][place] for place, prompt in enumerate(prompts)]
        rows = [fields_for_each(self._reward.for_each, fields[each]) for each in prompts]
        if not all(rows):
            raise BadInput(f'"{self._reward.for_each}" is empty; fill it in, or remove the row')
        templates = self._templates()
        readings = [
            [Reading(templates, row, self._earlier(each), text_with_calls(last_reply(each))) for row in own]
            for each, own in zip(trajectories, rows, strict=True)
        ]
        scores = self._read(readings, self._head.score)
        if self._head.entails and self._reward.weight >= 0:  # discounting a penalty would pay for repeats
            scores = list(map(_less_for_repeats, scores, trajectories))
        return _with_cut_off_last(scores, trajectories)

    def _prompt(self, trajectory: Trajectory) -> str:
        """An environment or a rollout function may have written it, and not the row."""
        opening = takewhile(lambda each: each["role"] != "assistant", trajectory.messages)
        asked = [each for each in (*self._task.messages, *opening) if each["role"] == "user"]
        return str(asked[-1].get("content") or "") if asked else ""

    def _templates(self) -> tuple[str, ...]:
        if self._reward.text:
            return tuple(filter(None, (self._reward.text, self._reward.text_pair)))
        if self._classifier.chats:
            return ()
        return ("{{prompt}}", "{{completion}}") if self._head.reads_pairs else ("{{completion}}",)

    def _earlier(self, trajectory: Trajectory) -> list[Message]:
        replies = [n for n, each in enumerate(trajectory.messages) if each["role"] == "assistant"]
        return self._task.messages + trajectory.messages[: max(replies, default=0)]

    def _by_choice(self, replies: list[str], fields: dict[str, Any]) -> list[Score]:
        """The model picks from the task alone, so no reply can sway it."""
        choices = {_as_a_choice(name): text for name, text in self._reward.choices.items()}
        if choices.keys().isdisjoint(replies):
            return [Score(0.0, reason=NO_CHOICE)] * len(replies)
        text = self._reward.text or "{{prompt}}"
        readings = [[Reading((text, each), fields, [], "")] for each in choices.values()]
        fits = self._read(readings, lambda logits: logits[self._head.place])
        if failed := next((each for each in fits if each.error), None):
            return [failed] * len(replies)
        best, fit = max(zip(choices, fits, strict=True), key=lambda pair: pair[1].value or 0.0)
        reason = f'The model chose "{best}". {fit.reason or ""}'.strip()
        return [
            Score(float(each == best), reason=reason if each in choices else NO_CHOICE) for each in replies
        ]

    def _read(self, readings: list[list[Reading]], value: Callable[[list[float]], float]) -> list[Score]:
        """The mean of each list. Equal inputs are computed once, so that equal replies tie exactly."""
        classifier = self._classifier
        fits = [[fitted(each, classifier.encode, classifier.context) for each in own] for own in readings]
        inputs = {tuple(each["input_ids"]): each for own in fits for parts, _ in own for each in parts}
        values = dict(zip(inputs, map(value, classifier.logits(list(inputs.values()))), strict=True))
        self.usage.add(JudgeUsage(len(inputs), sum(map(len, inputs))))
        if not all(map(math.isfinite, values.values())):
            return [Score(error="the reward model gave no finite number")] * len(readings)
        return [
            Score(
                fmean(fmean(values[tuple(each["input_ids"])] for each in parts) for parts, _ in own),
                reason=max((note for _, note in own), key=len) or None,
            )
            for own in fits
        ]


def _less_for_repeats(score: Score, trajectory: Trajectory) -> Score:
    """What is said twice follows all the more surely, so entailment alone would teach repeating."""
    if score.value is None or not (share := repeated_share(trajectory.completion)):
        return score
    kept = (1 - share) ** REPEAT_POWER
    reason = f"The reply repeats itself, which costs {1 - kept:.0%} of its score. {score.reason or ''}"
    return Score(score.value * kept, reason=reason.strip())


def _with_cut_off_last(scores: list[Score], trajectories: list[Trajectory]) -> list[Score]:
    """A classifier cannot tell that a reply was cut off, and most of them reward saying more."""
    pairs = list(zip(scores, trajectories, strict=True))
    finished = [score.value for score, each in pairs if each.finish == "stop" and score.value is not None]
    cap = min(finished, default=math.inf)
    return [
        Score(cap, reason=CUT_OFF)
        if score.value is not None and each.finish == "length" and score.value > cap
        else score
        for score, each in pairs
    ]


def _as_a_choice(text: str) -> str:
    return folded(clean(text)).strip(string.whitespace + ".!\"'*`")
