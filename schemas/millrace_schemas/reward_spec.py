"""The `[[rewards]]` tables of a job file."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from millrace_schemas.section import ModelSection, Section, names_code

DEFAULT_JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
OWN_REWARD = "environment"  # the part that an environment or a rollout function gives


class RewardSection(Section):
    type: str
    name: str | None = Field(None, min_length=1, description="What this part is called in reports.")
    weight: float = Field(1.0, description="Multiplies this part in the sum. 0 reports it only.")

    @property
    def label(self) -> str:
        return self.name or self.type


class PythonReward(RewardSection):
    type: Literal["python"]
    function: Annotated[str, names_code("reward.py:score")] = Field(
        description="`file.py:name` of the function that scores a reply."
    )
    timeout: float = Field(30.0, gt=0, description="Seconds that one call may take.")

    @property
    def label(self) -> str:
        return self.name or self.function.rpartition(":")[2]


class JudgeReward(RewardSection, ModelSection):
    model: str = Field(DEFAULT_JUDGE, min_length=1, description="The judge.")
    rubric: str | None = Field(None, description="What a good attempt is, in your words.")
    context_tokens: int | None = Field(
        None, ge=512, description="The judge's context, where it is smaller than Millrace would assume."
    )


class RulerReward(JudgeReward):
    type: Literal["ruler"]
    mode: Literal["auto", "listwise", "logprob"] = Field(
        "auto", description="`auto` is `listwise` with `base_url`, else `logprob`."
    )


class TextSimilarity(RewardSection):
    type: Literal["text_similarity"]
    reference: str = Field("{{reference}}", description="The right answer, with `{{column}}` filled in.")


Reward = Annotated[PythonReward | RulerReward | TextSimilarity, Field(discriminator="type")]


def _parts_can_be_told_apart(rewards: list[Reward]) -> list[Reward]:
    labels = [reward.label for reward in rewards]
    if OWN_REWARD in labels:
        raise ValueError(f'"{OWN_REWARD}" names the reward of an environment itself; choose another name')
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f'two rewards are called "{repeated}"; give one a different name')
    return rewards


Rewards = Annotated[list[Reward], AfterValidator(_parts_can_be_told_apart)]
