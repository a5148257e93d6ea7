"""What travels between the stages."""

import copy
import time
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct, field

from millrace_schemas.codec import COMPACT_FORMAT, FORMAT, Stored
from millrace_schemas.messages.judge_checks import JudgeCheck
from millrace_schemas.messages.reasoning import with_reasoning_apart
from millrace_schemas.messages.thinking import Thinking
from millrace_schemas.messages.turns import CompactTurns
from millrace_schemas.messages.turns import Turn as Turn
from millrace_schemas.names import with_revision

LARGEST_SCORE = 1e30
NAME_CHARACTERS = 100
UNFINISHED = "it was cut off by max_turns or the end of the context, before your code gave it a final reward"
NO_SCORE = "got no score"

Message = dict[str, Any]
"""A chat message in OpenAI's shape, with `content` as a string or None.

An assistant's `content` is its answer alone. Any reasoning is in `reasoning_content`.
"""
Tool = dict[str, Any]
"""A tool in OpenAI's shape: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
Finish = Literal["stop", "length", "truncated", "turns"]
"""How a trajectory ended: by itself, at `max_tokens`, at the end of the context, or at `max_turns`."""
UNENDED = "unended"  # a key of a rejected message that was cut off, and so has no end token


class Form(Struct, frozen=True):
    """What a live call held its reply to, so that a replay is held to it too."""

    schema: dict[str, Any] | None = None
    must_call: list[str] = []
    thinking: Thinking = "auto"


class Task(Stored, kw_only=True):
    """One prompt. `fields` are the row's columns: Python rewards get them; the model and RULER do not."""

    messages: list[Message]
    fields: dict[str, Any] = {}
    origin: str = ""  # "train.csv line 14"
    tools: list[Tool] = []
    environment: str = ""  # its name, in a job with several
    form: Form | None = None
    captured: bool = False  # it is the call `origin`, so no copy of its text may outlive that call
    # A preference: two ways to go on from `messages`, or only one where a reply was rated by itself.
    chosen: list[Message] = []
    rejected: list[Message] = []

    @property
    def preferences(self) -> list[tuple[list[Message], float]]:
        """Those of the two that it has, with 1 for the chosen and -1 for the rejected."""
        return [(each, sign) for each, sign in ((self.chosen, 1.0), (self.rejected, -1.0)) if each]


class Policy(Struct, frozen=True):
    """Weights to sample from: a base model, perhaps with folders in the blob store that change it."""

    base_model: str
    adapter: str | None = None
    weights: str | None = None  # all parameters, in place of the base model's own
    upstream: bool = False  # `base_model` is "provider/model", at a provider that the operator configured
    thinking: Thinking = "auto"  # as it was trained, and so the default of every call to it
    revision: str | None = None  # the base model's commit on the hub; with none, whichever a machine has

    @property
    def base(self) -> str:
        """The name by which to read the base model's files."""
        return with_revision(self.base_model, self.revision)

    @property
    def served_name(self) -> str:
        # A folder is never written twice, so an engine's cache cannot serve old weights under it.
        return self.adapter or self.weights or self.base


class Ticket(Struct, frozen=True):
    """Names one group: the job's nth for training, or held-out task n at `eval_step`.

    An `eval_step` below 0 is one side of a trial.
    """

    job: str
    index: int
    eval_step: int | None = None

    @property
    def key(self) -> str:
        return str(self.index) if self.eval_step is None else f"e{self.eval_step}-{self.index}"


class Assignment(Stored, kw_only=True):
    ticket: Ticket
    task: Task
    demonstration: bool = False  # to imitate: the task's own conversation, or else the teacher's trajectory
    judge_modes: dict[str, str] = {}  # what the job's check chose for `mode = "auto"`, by reward
    check_on: list[Task] | None = None  # in place of `task`: the job's judges are to be measured on these


class Trajectory(Struct, kw_only=True):
    """One trajectory. With an `error` it is unscored: `reward` stays None, never 0."""

    messages: list[Message]  # those after the task's own
    if TYPE_CHECKING:
        turns: list[Turn] = []
    else:  # only the decoder sees the compact form, which `__post_init__` expands
        turns: list[Turn] | CompactTurns = []
    finish: Finish = "stop"
    reward: float | None = None
    stand_in: bool = False  # the reward only says that the trajectories tie, not how good they are
    ranks_last: bool = False  # unscored, perhaps by the policy's own doing; other unscored ones are left out
    provisional: bool = False  # it was cut off, and its code may have had a final reward still to give
    parts: dict[str, float] = {}  # each reward's own score, by label, before its weight
    metrics: dict[str, float] = {}
    reasons: dict[str, str] = {}
    error: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.turns, CompactTurns):
            self.turns = self.turns.expanded()
        # Also runs on decoding, so reasoning is no part of an answer whoever made the trajectory.
        self.messages = [with_reasoning_apart(each, sampled_here=bool(self.turns)) for each in self.messages]

    def keep_within_bounds(self) -> None:
        """Scores come from users' code and runners, and what is made of them goes into the job's record."""
        if self.reward is not None and not abs(self.reward) <= LARGEST_SCORE:
            self.error = f"the reward {self.reward:g} is too large; keep it within {LARGEST_SCORE:g}"
        if self.error:
            self.reward = None
        self.parts, self.metrics = (
            {name[:NAME_CHARACTERS]: value for name, value in named.items() if abs(value) <= LARGEST_SCORE}
            for named in (self.parts, self.metrics)
        )

    @property
    def is_taught(self) -> bool:
        return bool(self.turns) and all(each.teacher for each in self.turns)

    @property
    def completion(self) -> str:
        return self._last_reply.get("content") or ""

    @property
    def reasoning(self) -> str:
        return self._last_reply.get("reasoning_content") or ""

    @property
    def _last_reply(self) -> Message:
        return next((each for each in reversed(self.messages) if each["role"] == "assistant"), {})


class JudgeUsage(Struct):
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, other: "JudgeUsage") -> None:
        self.calls += other.calls
        self.prompt_tokens += other.prompt_tokens
        self.completion_tokens += other.completion_tokens


class Group(Stored, kw_only=True):
    """The trajectories at one task, all sampled from `policy`, the job's version after `step` updates."""

    newest_format = COMPACT_FORMAT
    ticket: Ticket
    task: Task
    policy: Policy | None = None
    step: int = 0
    trajectories: list[Trajectory] = []
    judge_usage: JudgeUsage = field(default_factory=JudgeUsage)
    tokens: tuple[int, int] | None = None  # that the model read and wrote, on a held-out task
    judge_modes: dict[str, str] = {}  # its assignment's
    check_on: "list[Group] | None" = None  # what the job's judges are to be measured on
    judge_check: JudgeCheck | None = None  # and the result, in its place
    error: str | None = None  # the whole group failed
    demonstration: bool = False  # its trajectories are given: imitated, or the task's preferences
    relative: bool = False  # the rewards are wins and losses within the group, so already advantages
    graded: bool = False  # each reward is a judge's probability of a pass
    baseline: float | None = None  # one rated reply from live traffic, to be measured against this

    def __post_init__(self) -> None:
        if self.format == COMPACT_FORMAT:  # its turns have been expanded
            self.format = FORMAT

    def compact(self) -> Self:
        if all(len(each.turns) < 2 for each in self.trajectories):
            return self
        group = copy.copy(self)  # unlike `replace`, it skips `__post_init__`
        group.format, group.trajectories = COMPACT_FORMAT, list(map(copy.copy, self.trajectories))
        for each in group.trajectories:
            each.turns = CompactTurns.of(each.turns)  # type: ignore[assignment]
        return group

    @classmethod
    def failed(cls, assignment: Assignment, cause: str) -> "Group":
        ticket, task = assignment.ticket, assignment.task
        return cls(ticket=ticket, task=task, demonstration=assignment.demonstration, error=cause)

    @property
    def cause(self) -> str | None:
        """Why the group, or its first unscored trajectory, has no reward."""
        return self.error or next((each.error for each in self.trajectories if each.error), None)


def nearly_all_failed(groups: Collection[Group]) -> str | None:
    """Says so, with the commonest cause, where nine in ten trajectories have no reward."""
    causes: list[str | None] = []
    for group in groups:
        causes += [group.error or each.error for each in group.trajectories] or [group.error]
    failures = Counter(each for each in causes if each and each != UNFINISHED)  # a model can learn to finish
    if not failures or failures.total() < 0.9 * len(causes):
        return None
    cause = failures.most_common(1)[0][0][:4000]  # it will stand in the job's record, which must stay small
    cut_off = sum(each.finish == "length" for group in groups for each in group.trajectories if each.error)
    hint = f" ({cut_off} were cut off at max_tokens; raise it under [train])" * bool(cut_off)
    return f"{failures.total()} of {len(causes)} attempts {NO_SCORE}{hint}: {cause}"


class NewVersion(Stored, kw_only=True):
    job: str
    step: int
    policy: Policy


class LoadRequest(Stored, kw_only=True):
    policy: Policy


class LoadReply(Stored, kw_only=True):
    """Neither field is set while the weights are still loading."""

    context_tokens: int | None = None
    error: str | None = None
    passing: bool = False  # the error is an outage, such as the store's, so asking again may work


class Event(Stored, kw_only=True):
    kind: Literal["status", "plan", "phase", "step", "eval", "warning", "decision", "judge_check"]
    message: str
    data: dict[str, Any] = {}
    time: float = field(default_factory=time.time)


class DeadLetter(Stored, kw_only=True):
    subject: str
    cause: str
    time: float = field(default_factory=time.time)
