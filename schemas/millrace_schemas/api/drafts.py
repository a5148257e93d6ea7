"""Bodies of the routes that help to draft a job: reading its tasks, trying rewards, planning for GPUs."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from millrace_schemas.api.inspection import TaskView
from millrace_schemas.config.agent import AgentSpec, McpServer
from millrace_schemas.config.job import DataSpec, JobSpec, TeacherSpec
from millrace_schemas.config.rewards import Rewards
from millrace_schemas.config.section import EncodingName, PlainName
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.messages.groups import Message, Tool

MOST_REPLIES = 8


class ReadRequest(BaseModel):
    """It names no path, so the server reads only what was uploaded."""

    model_config = ConfigDict(extra="forbid")

    eval_file: str | None = Field(None, description="Held-out rows. Without it, a stable share of the file.")
    encoding: EncodingName | None = Field(None, description="Of files that are not UTF-8 and have no mark.")
    system: str | None = None
    prompt: str | None = None
    reference: str | None = None
    rewards: Rewards = Field([], description="The rows are checked for the columns that these need.")
    mcp_servers: dict[PlainName, McpServer] = {}
    environment: AgentSpec = Field(default_factory=AgentSpec)
    train: TrainSpec = Field(
        default_factory=TrainSpec, description="Its algorithm says what a row must hold."
    )
    teacher: TeacherSpec | None = None
    keep: bool = Field(False, description="Store the tasks as task sets, for POST /v1/jobs.")

    @model_validator(mode="after")
    def _makes_a_job(self) -> Self:
        try:
            self.spec("" if self.environment.package else "file")
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self

    def spec(self, train: str, eval: str | None = None) -> JobSpec:
        data = DataSpec(
            train=train, eval=eval, **self.model_dump(include={"system", "prompt", "reference", "encoding"})
        )
        tables = ("rewards", "mcp_servers", "environment", "train", "teacher")
        return JobSpec(
            name="draft", base_model="draft", data=data, **{key: getattr(self, key) for key in tables}
        )


class DatasetRequest(ReadRequest):
    """Without `dataset`, the tasks are those of the package that `environment` names."""

    eval_file: None = None
    dataset: str | None = Field(None, description="Such as hf://datasets/OWNER/NAME?split=train.")
    eval_dataset: str | None = Field(None, description="Held-out rows. Without it, a stable share.")

    @model_validator(mode="after")
    def _names_one_source(self) -> Self:
        if bool(self.environment.package) != (not self.dataset) or (self.eval_dataset and not self.dataset):
            raise ValueError("give either dataset, or an environment that names a package")
        return self


class Reading(BaseModel):
    rows: list[dict[str, Any]] = Field([], description="The first few, as they were read.")
    problem: str | None = Field(None, description="Why the file gives no tasks.")
    tasks: list[TaskView] = Field([], description="The first few to train on.")
    counts: dict[str, int] = {}
    notes: list[str] = []
    locations: dict[str, str] = Field({}, description="Of a data set on the hub, with its commit.")
    task_sets: dict[str, str] = Field({}, description="With `keep`: ids, under the keys of POST /v1/jobs.")


class EarlierJob(BaseModel):
    request: dict[str, Any] = Field(description="Its body for POST /v1/jobs, without keys at their defaults.")
    tasks: list[TaskView] = Field(description="The first few to train on.")
    counts: dict[str, int]


class PlacementRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    spec: JobSpec
    gpus: str = Field(max_length=32, description="A count and a card or a size, such as 8xH100 or 2x48GB.")


class TryRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rewards: Rewards = Field(min_length=1, max_length=16)
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = []
    fields: dict[str, Any] = {}
    replies: Annotated[list[str], Field(min_length=1, max_length=MOST_REPLIES)]

    @model_validator(mode="after")
    def _makes_a_job(self) -> Self:
        self.spec()
        return self

    def spec(self) -> JobSpec:
        return ReadRequest(rewards=self.rewards).spec("none")
