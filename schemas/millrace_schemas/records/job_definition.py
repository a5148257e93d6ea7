"""What was asked of a job. Once the job is created, only its number of steps can change."""

import time
from typing import Any

from msgspec import Struct, field

from millrace_schemas.codec import Stored
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Policy
from millrace_schemas.names import DEFAULT_PROJECT
from millrace_schemas.records.job_kinds import JobKind, Source, kind_of
from millrace_schemas.records.projects import OPERATOR


class ForkPoint(Struct):
    """The version of another job that a fork began from."""

    job: str
    step: int
    version: str
    groups: int  # how far that job had come in its tasks by then


class SweepRun(Struct):
    """A job's part in a sweep."""

    id: str
    values: dict[str, Any]  # the keys of `[train]` in which the runs differ
    first_job: str


class JobDefinition(Stored, kw_only=True):
    id: str
    name: str
    spec: dict[str, Any]
    source: Source = "workers"
    train_tasks: str
    eval_tasks: str
    demonstrations: str | None = None  # a task set
    guard_tasks: str | None = None
    checks_judges: bool = False  # before it trains
    judge_pairs: str | None = None  # a task set of preference pairs for that
    teacher: Policy | None = None  # in on-policy distillation
    first_version: int  # step n is the version name@(first_version + n)
    forked_from: ForkPoint | None = None
    sweep: SweepRun | None = None
    created_at: float = field(default_factory=time.time)
    project: str = DEFAULT_PROJECT
    started_by: str = OPERATOR  # or a key's id

    @property
    def kind(self) -> JobKind:
        return kind_of(self.source, self.spec.get("traffic") is not None)

    @property
    def first_group(self) -> int:
        """The place in the order of the tasks at which the job begins."""
        return self.forked_from.groups if self.forked_from else 0

    @property
    def task_sets(self) -> set[str]:
        ids = self.train_tasks, self.eval_tasks, self.demonstrations, self.guard_tasks, self.judge_pairs
        return set(filter(None, ids))

    @property
    def needs_reference(self) -> bool:
        return TrainSpec.model_validate(self.spec["train"]).needs_reference

    def version_name(self, step: int) -> str:
        return f"{self.name}@{self.first_version + step}"
