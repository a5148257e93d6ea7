"""The `[traffic]` table of a job file: learning from the calls to the job's model."""

from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, model_validator

from millrace_schemas.config.capture import CaptureSpec
from millrace_schemas.config.section import Auto, ModelSection, PlainName, Section

Limit = Annotated[int | None, Field(ge=1)]
HOSTED_READER_TOKENS = 20_000_000


class BudgetSpec(Section):
    steps: int = Field(
        500,
        ge=1,
        description="The most training steps in a day. A batch whose rewards all tie counts too, though it "
        "changes no weights.",
    )
    tokens: Limit = Field(
        None, description="The most prompt and reply tokens that training may use in a day."
    )
    judge_tokens: Limit = Field(
        None,
        description="The most input and output tokens that judges may use in a day. With a hosted reader and "
        "no `judge_spend`, the default is 20 million.",
    )
    judge_spend: float | None = Field(None, gt=0, description="What judges may cost in a day.")
    judge_price: list[Annotated[float, Field(ge=0)]] | None = Field(
        None, min_length=2, max_length=2, description="The price of a million tokens, as `[input, output]`."
    )

    @model_validator(mode="after")
    def _spend_has_a_price(self) -> Self:
        if self.judge_spend and not self.judge_price:
            raise ValueError("judge_spend needs judge_price, for example judge_price = [0.15, 0.6]")
        return self


class TrafficSpec(Section):
    model: PlainName | None = Field(None, description="In a judge's job, the model whose feedback it learns.")
    replay: bool = Field(
        True, description="Sample new groups for captured prompts, and train on their rewards."
    )
    feedback: bool = Field(True, description="Train on rated replies, and imitate corrections.")
    distil_steps: int = Field(
        100, ge=0, description="Steps that imitate upstream or imported replies before replay begins."
    )
    feedback_wait_seconds: Annotated[float, Field(ge=0)] | Auto = Field(
        "auto", description="How long an unrated upstream reply waits for feedback before it is imitated."
    )
    replies_per_step: Annotated[int, Field(ge=2, le=4096)] | Auto = Field(
        "auto", description="Rated replies in a step. `auto` is four times `groups_per_step`."
    )
    recent_versions: int = Field(
        3, ge=1, description="Rated replies are used from this many of the last promoted versions."
    )
    held_out: float = Field(0.1, ge=0, le=0.9, description="The share of prompts that is never trained on.")
    good_reward: float = Field(1.0, description="A reply rated this or higher counts as a right answer.")
    answered_only: bool = Field(
        False,
        description="Replay and test only calls whose right answer is known. A reward that reads "
        "`reference` turns this on.",
    )
    max_repeats: int = Field(
        2, ge=1, description="How often one prompt may be used in a day, by each kind of training."
    )
    max_user_share: float = Field(
        0.25, gt=0, le=1, description="The largest share of a batch that may come from one user."
    )
    reader: ModelSection | None = None
    capture: CaptureSpec | None = None
    budget: BudgetSpec = Field(default_factory=BudgetSpec)

    @field_serializer("capture")
    def _only_named_keys(self, capture: CaptureSpec | None) -> dict[str, Any] | None:
        """The others keep the values that the model's rule has."""
        return None if capture is None else capture.model_dump(exclude_unset=True)

    @model_validator(mode="after")
    def _has_a_path(self) -> Self:
        if not (self.replay or self.feedback or self.distil_steps):
            raise ValueError("replay, feedback and distil_steps are all off, so nothing would be learned")
        if self.reader and not self.feedback:
            raise ValueError("the reader infers feedback, but feedback is off; remove one")
        return self

    @model_validator(mode="after")
    def _hosted_reader_has_a_limit(self) -> Self:
        """It reads every next message, so the job's users would decide what it costs."""
        if self.reader and self.reader.base_url and not self.budget.judge_spend:
            self.budget.judge_tokens = self.budget.judge_tokens or HOSTED_READER_TOKENS
        return self
