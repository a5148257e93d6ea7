"""The job file. Each description is also the key's line in the reference."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from millrace_schemas.names import MODEL_NAME

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class DataSpec(Section):
    train: str = Field(min_length=1, description="Training rows: a path or any fsspec URL.")
    eval: str | None = Field(None, description="Held-out rows. Without it, a stable share of `train`.")
    system: str | None = Field(None, description="System message; may use `{{column}}`.")
    prompt: str | None = Field(None, description="User message, with `{{column}}` filled from the row.")


class RewardSection(Section):
    name: str | None = Field(None, min_length=1, description="What this part is called in reports.")
    weight: float = Field(1.0, description="Multiplies this part in the sum. 0 reports it only.")


class PythonReward(RewardSection):
    type: Literal["python"]
    function: str = Field(description="`file.py:name` of the function that scores a reply.")
    timeout: float = Field(30.0, gt=0, description="Seconds that one call may take.")

    @field_validator("function")
    @classmethod
    def _file_and_name(cls, function: str) -> str:
        file, _, name = function.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise ValueError('write it as "file.py:function", for example "reward.py:score"')
        return function

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]


class RulerReward(RewardSection):
    type: Literal["ruler"]
    model: str = Field(DEFAULT_JUDGE, min_length=1, description="The judge.")
    base_url: str | None = Field(
        None, description="An OpenAI-compatible endpoint. Without it, Millrace serves the judge."
    )
    api_key_env: str | None = Field(None, description="The variable that holds the endpoint's key.")
    rubric: str | None = Field(None, description="What a good attempt is, in your words.")
    mode: Literal["auto", "listwise", "logprob"] = Field(
        "auto", description="`auto` is `listwise` with `base_url`, else `logprob`."
    )
    context_tokens: int | None = Field(
        None, ge=512, description="The judge's context, where it is smaller than Millrace would assume."
    )
    timeout: float = Field(600.0, gt=0, description="Seconds that one call may take, with its retries.")

    @model_validator(mode="after")
    def _endpoint_is_whole(self) -> Self:
        if self.base_url is None:
            if self.api_key_env:
                raise ValueError("api_key_env needs base_url")
        elif not re.match(r"https?://[^/\s]", self.base_url):
            raise ValueError("base_url must start with http:// or https://")
        elif "model" not in self.model_fields_set:
            raise ValueError("base_url needs model: the judge's name at that endpoint")
        return self

    @property
    def label(self) -> str:
        return self.name or "ruler"


Reward = Annotated[PythonReward | RulerReward, Field(discriminator="type")]


class TrainSpec(Section):
    steps: int = Field(100, ge=1, le=10**7, description="Updates to make.")
    group_size: int = Field(8, ge=2, le=128, description="Attempts at each task.")
    groups_per_step: Annotated[int, Field(ge=1, le=1024)] | Auto = Field(
        "auto", description="Groups in an update."
    )
    max_tokens: int = Field(256, ge=1, le=10**6, description="Longest reply, in tokens.")
    eval_every: int = Field(10, ge=1, description="Steps between held-out evaluations.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds task order, sampling and the adapter.")
    temperature: float = Field(1.0, ge=0.05, le=2, description="Sampling temperature in training.")
    top_p: float = Field(1.0, description="Must be 1 in training.")
    learning_rate: Annotated[float, Field(gt=0, le=1)] | Auto = Field("auto", description="AdamW's rate.")
    advantage: Literal["auto", "center", "deviation", "mean"] = Field(
        "auto", description="What divides reward minus the group's mean: nothing, the deviation or the mean."
    )
    method: Literal["lora"] = Field("lora", description="What is trained.")
    lora_rank: int = Field(16, ge=1, le=512, description="Rank of the adapter, on all linear layers.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field("auto", description="The learner's base weights.")
    zero_stage: Literal["auto", 0] = Field("auto", description="DeepSpeed's ZeRO stage.")
    max_staleness: int = Field(4, ge=0, le=64, description="Versions that a group may lag and still train.")
    kl: float = Field(0.0, ge=0, description="Weight of a KL penalty against the base model.")

    @field_validator("top_p")
    @classmethod
    def _whole_distribution(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError("top_p below 1 biases the gradient; remove it, or lower temperature instead")
        return top_p


def _default_rewards() -> list[Any]:
    return [RulerReward(type="ruler")]


class JobSpec(Section):
    name: str = Field(description="The model's name; its versions are `name@N`.")
    base_model: str = Field(min_length=1, description="A hub name, a folder, or an earlier `name@12`.")
    data: DataSpec
    rewards: list[Reward] = Field(default_factory=_default_rewards, min_length=1)
    train: TrainSpec = Field(default_factory=TrainSpec)

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if not re.fullmatch(MODEL_NAME, name):
            raise ValueError(
                'use at most 64 letters, digits, "-", "_" or ".", starting with a letter or digit'
            )
        return name

    @field_validator("rewards")
    @classmethod
    def _parts_can_be_told_apart(cls, rewards: list[Reward]) -> list[Reward]:
        labels = [reward.label for reward in rewards]
        if repeated := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f'two rewards are called "{repeated}"; give one a different name')
        if not any(reward.weight for reward in rewards):
            raise ValueError("every weight is 0, so nothing would be learned")
        return rewards
