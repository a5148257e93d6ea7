"""The job file. Each description is also the key's line in the reference."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from millrace_schemas.config.agent import AgentSpec, McpServer
from millrace_schemas.config.judge_check import JudgeCheckSpec, is_judge
from millrace_schemas.config.promotion import GuardSpec, PromotionSpec
from millrace_schemas.config.rewards import (
    FittedReward,
    JudgeReward,
    PythonReward,
    Reward,
    Rewards,
    RulerReward,
    TextSimilarity,
)
from millrace_schemas.config.section import EncodingName, ModelSection, PlainName, Section
from millrace_schemas.config.traffic import TrafficSpec
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.config.triggers import Trigger
from millrace_schemas.names import ENDLESS_STEPS


class DataSpec(Section):
    train: str = Field("", description="Training rows: a path or any fsspec URL.")
    eval: str | None = Field(
        None, description="Held-out rows. By default, about a tenth of `train` is held out."
    )
    system: str | None = Field(None, description="A template for the system message.")
    prompt: str | None = Field(
        None, description="A template for the user message. `{{column}}` is filled from the row."
    )
    reference: str | None = Field(
        None, description="A template for the right answer. By default, the column `reference`."
    )
    demonstrations: str | None = Field(None, description="Whole conversations to imitate, as chat rows.")
    encoding: EncodingName | None = Field(
        None, description="The encoding of those files that have no byte-order mark. By default, UTF-8."
    )


class TeacherSpec(ModelSection):
    min_reward: float | None = Field(
        None, description="If set, only trajectories with at least this reward are imitated."
    )
    max_tokens: int = Field(
        8192, ge=1, description="The most tokens in one of the teacher's replies, with its reasoning."
    )


class EnvironmentSpec(AgentSpec):
    """Tasks, the way that trajectories at them unfold, and their rewards."""

    name: PlainName = Field(description="What this environment is called in reports.")
    weight: float = Field(1.0, gt=0, description="Its relative share of the groups.")
    data: DataSpec = Field(default_factory=DataSpec)
    rewards: Rewards = []
    mcp_servers: dict[PlainName, McpServer] = {}

    @model_validator(mode="after")
    def _tools_have_a_caller(self) -> Self:
        if not (self.package or "data" in self.model_fields_set):
            raise ValueError('no [environments.data] table; add one, with train = "your-file.csv"')
        _check_data(self, self.data, "[environments.data]")
        _check_tools(self, self.mcp_servers)
        return self

    @property
    def is_agent(self) -> bool:
        return bool(self.code or self.mcp_servers or self.mcp_config)


class JobSpec(Section):
    name: PlainName = Field(description="The model's name; its versions are `name@N`.")
    base_model: str = Field(min_length=1, description="A hub name, a folder, or an earlier `name@12`.")
    data: DataSpec | None = None
    rewards: Rewards = []
    environment: AgentSpec = Field(default_factory=AgentSpec)
    mcp_servers: dict[PlainName, McpServer] = {}
    environments: list[EnvironmentSpec] = []
    judge_check: JudgeCheckSpec = Field(default_factory=JudgeCheckSpec)
    teacher: TeacherSpec | None = None
    train: TrainSpec = Field(default_factory=TrainSpec)
    traffic: TrafficSpec | None = None
    promotion: PromotionSpec | None = None
    triggers: list[Trigger] = []

    @field_validator("environments")
    @classmethod
    def _names_differ(cls, environments: list[EnvironmentSpec]) -> list[EnvironmentSpec]:
        names = [each.name for each in environments]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f'two environments are called "{repeated}"; give one a different name')
        return environments

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if self.traffic:
            self._fit_traffic(self.traffic)
        if not self.environments:
            if self.environment.package:
                self.data = self.data or DataSpec()
            if self.data is None:
                raise ValueError('no [data] table; add one, with train = "your-file.csv"')
            if not self.traffic:
                _check_data(self.environment, self.data, "[data]")
            _check_tools(self.environment, self.mcp_servers)
            self.rewards = self._or_default(self.rewards, self.environment)
        elif self.data or self.rewards or self.mcp_servers or self.environment != AgentSpec():
            raise ValueError(
                "with [[environments]], each has its own data, rewards and tools: "
                "write [environments.data], [[environments.rewards]] and so on below it"
            )
        for each in self.environments:
            each.rewards = self._or_default(each.rewards, each)
        if self.traffic or self.triggers:  # nobody is watching, so nothing takes over untested
            self.promotion = self.promotion or PromotionSpec()
        templates = (text for each in self.rewards for text in each.templates)  # a checklist's are prose
        if self.traffic and any(re.search(r"\{\{[^{}]*\breference\b", text) for text in templates):
            self.traffic.answered_only = True
        self._fit_algorithm()
        self._fit_judge()
        self._fit_guards()
        self.judge_check.check_against(
            (reward for each in self.mix for reward in each.rewards), any(each.code for each in self.mix)
        )
        return self

    def _fit_traffic(self, traffic: TrafficSpec) -> None:
        if self.environments or self.mcp_servers or self.environment != AgentSpec():
            raise ValueError(
                "traffic: a replayed call runs no tool and no environment, so that it has no side effects; "
                "train the agent in a job of its own"
            )
        if self.teacher or self.train.objective != "rl" or self.train.warmup not in ("auto", 0):
            raise ValueError(
                "traffic: remove [teacher], objective and warmup; upstream replies and corrections teach here"
            )
        self.data = self.data or DataSpec()
        if not (traffic.held_out or self.data.eval or self.data.train):
            raise ValueError("traffic: held_out = 0 leaves nothing to test on; set eval under [data]")
        if "steps" not in self.train.model_fields_set:
            self.train.steps = ENDLESS_STEPS

    def _fit_algorithm(self) -> None:
        source, teacher, name = self.train.learns_from, self.teacher, f'algorithm = "{self.train.algorithm}"'
        if source != "rewards" and any(each.data.demonstrations for each in self.mix):
            raise ValueError(f"{name} imitates nothing; remove demonstrations under [data]")
        if source == "teacher" and (not teacher or teacher.base_url or teacher.min_reward is not None):
            raise ValueError(
                f"{name} needs a [teacher] that Millrace serves, with a model and no base_url or min_reward; "
                'to imitate a hosted teacher, set objective = "supervised" instead'
            )
        if source != "preferences":
            return
        if teacher or any(each.is_agent for each in self.mix):
            raise ValueError(
                f"{name} trains on given replies; remove [teacher], environments' code and tools"
            )
        if traffic := self.traffic:
            asked = [key for key in ("replay", "distil_steps") if key in traffic.model_fields_set]
            if not traffic.feedback or any(getattr(traffic, key) for key in asked):
                raise ValueError(f"traffic: {name} learns from feedback alone; remove the other switches")
            traffic.replay, traffic.distil_steps = False, 0

    def _fit_judge(self) -> None:
        traffic, name = self.traffic, 'algorithm = "judge"'
        if not self.train.fits_a_judge:
            if traffic and traffic.model:
                raise ValueError(f"traffic: only a job with {name} learns from another model's calls")
            return
        gate = self.promotion = self.promotion or PromotionSpec()
        if gate.guards or gate.canary or self.environments:
            raise ValueError(f"{name} answers no calls; remove guards, the canary and [[environments]]")
        if traffic and traffic.model in (None, self.name):
            raise ValueError('traffic: name the model whose replies are rated, as in model = "support"')
        if traffic and (self.rewards or traffic.reader):
            raise ValueError(f"traffic: {name} learns from users' own ratings; remove rewards and the reader")

    def _fit_guards(self) -> None:
        names = [each.name for each in self.mix]
        for guard in self.guards:
            if guard.name in names:
                raise ValueError(f'promotion: the name "{guard.name}" is taken; give the guard set another')
            names.append(guard.name)
            if not any(reward.weight for reward in guard.rewards):
                inherited = [each.model_copy() for each in self.rewards if each.weight]
                guard.rewards = inherited or [RulerReward(type="ruler")]

    def _or_default(self, rewards: list[Reward], agent: AgentSpec) -> list[Reward]:
        if agent.code or any(reward.weight for reward in rewards):
            return rewards
        if rewards:
            whose = f' of "{agent.name}"' if isinstance(agent, EnvironmentSpec) else ""
            raise ValueError(f"rewards{whose}: every weight is 0, so nothing would be learned")
        if self.train.fits_a_judge or (self.train.learns_from != "rewards" and not self.traffic):
            return []  # the rollout worker measures its held-out tasks, by likelihood
        if self.train.objective == "supervised" and not self.teacher:
            return [TextSimilarity(type="text_similarity")]
        return [RulerReward(type="ruler")]

    @property
    def mix(self) -> list[EnvironmentSpec]:
        """The job's environments. Without `[[environments]]` there is one, whose name is empty."""
        if self.data is None:
            return self.environments
        tables: dict[str, Any] = {
            "name": "",
            "data": self.data,
            "rewards": self.rewards,
            "mcp_servers": self.mcp_servers,
        }
        return [EnvironmentSpec.model_construct(**dict(self.environment) | tables)]

    @property
    def guards(self) -> list[GuardSpec]:
        return self.promotion.guards if self.promotion else []

    @property
    def scored(self) -> list[EnvironmentSpec]:
        """All that a task can belong to: the environments, then the guard sets."""
        return self.mix + [_as_environment(each) for each in self.guards]

    @property
    def helpers(self) -> list[ModelSection]:
        """The judges, the teacher and the reader of users' words."""
        judges = [each for part in self.scored for each in part.rewards if isinstance(each, JudgeReward)]
        return [*judges, *filter(None, [self.teacher, self.traffic.reader if self.traffic else None])]

    @property
    def fitted_judges(self) -> set[str]:
        return {each.model for part in self.scored for each in part.rewards if isinstance(each, FittedReward)}

    @property
    def traffic_of(self) -> str:
        """The model whose calls a continuous job learns from."""
        return (self.traffic and self.traffic.model) or self.name

    @property
    def checks_judges(self) -> bool:
        """Whether it learns from a judge, which is then measured first."""
        samples = not self.traffic or self.traffic.replay or bool(self.mix[0].data.train)
        judged = any(is_judge(reward) and reward.weight for each in self.mix for reward in each.rewards)
        learns = self.train.objective == "rl" and self.train.learns_from == "rewards"
        return self.judge_check.enabled and learns and samples and judged

    @property
    def own_work(self) -> str | None:
        """The first thing in the job that takes its user's code or secrets, as words after "let jobs"."""
        for each in self.scored:
            if any(isinstance(reward, PythonReward) for reward in each.rewards):
                return "run Python rewards"
            if each.is_agent:
                return "run their own tools or environments"
        if called := next((each for each in self.helpers if each.base_url), None):
            return f"call a {'teacher' if called is self.teacher else 'judge'} at base_url"
        return None

    def outline(self) -> dict[str, Any]:
        """All that a server needs where others make the groups: no path, prompt, tool, reward or endpoint."""
        outline = self.model_dump(include={"name", "base_model", "train"})
        if self.promotion:
            outline |= self.model_dump(include={"traffic", "promotion", "triggers"})
            outline["promotion"]["guards"] = [
                {"name": each.name, "tolerance": each.tolerance, "data": "uploaded"} for each in self.guards
            ]
        unnamed = {"data": {"train": "uploaded"}}
        if self.teacher:
            model = self.teacher.model if self.train.learns_from == "teacher" else "the runner's"
            outline["teacher"] = {"model": model, "min_reward": self.teacher.min_reward}
        if not self.environments:
            return outline | unnamed
        return outline | {
            "environments": [{"name": each.name, "weight": each.weight} | unnamed for each in self.mix]
        }


def _as_environment(guard: GuardSpec) -> EnvironmentSpec:
    data = DataSpec(
        train=guard.data, **guard.model_dump(include={"system", "prompt", "reference", "encoding"})
    )
    return EnvironmentSpec.model_construct(name=guard.name, data=data, rewards=guard.rewards)


def _check_data(agent: AgentSpec, data: DataSpec, table: str) -> None:
    if agent.package:
        brought = ("reference",) if agent.openenv else ("train", "eval", "prompt", "reference")
        if key := next((key for key in brought if getattr(data, key)), None):
            raise ValueError(f"{agent.package} brings its own tasks; remove {key} under {table}")
    elif not data.train:
        raise ValueError(f'"train" is missing; add it under {table}, as train = "your-file.csv"')


def _check_tools(agent: AgentSpec, servers: dict[str, McpServer]) -> None:
    if agent.package and (servers or agent.mcp_config):
        raise ValueError(f"{agent.package} brings its own tools, so remove the MCP servers")
    if agent.rollout and (servers or agent.mcp_config):
        raise ValueError("a rollout function calls its own tools, so remove the MCP servers, or rollout")
