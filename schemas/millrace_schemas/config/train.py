"""The `[train]` table of a job file."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from millrace_schemas.config.algorithms import ALGORITHMS
from millrace_schemas.config.section import Auto, Section
from millrace_schemas.messages.thinking import Effort, reasoning_budget

MOST_AUTOMATIC_WARMUP = 100
REPLY_TOKENS = 256


class TrainSpec(Section):
    objective: Literal["rl", "supervised"] = Field(
        "rl", description="`supervised` imitates demonstrations, reference answers or the teacher."
    )
    algorithm: str = Field(
        "default",
        description="How the model learns, such as `grpo`, `dpo` or `distillation`.",
        json_schema_extra={"enum": [*ALGORITHMS]},
    )
    steps: int = Field(100, ge=1, le=10**7, description="Training steps, not counting the warm-up.")
    warmup: Annotated[int, Field(ge=0, le=10**6)] | Auto = Field(
        "auto",
        description="Supervised steps before RL. `auto` goes on until enough groups have differing rewards.",
    )
    group_size: int = Field(
        8, ge=2, le=128, description="Trajectories sampled for each task. In distillation the default is 2."
    )
    groups_per_step: Annotated[int, Field(ge=1, le=1024)] | Auto = Field(
        "auto", description="Groups in each step's batch."
    )
    max_tokens: Annotated[int, Field(ge=1, le=10**6)] | Auto = Field(
        "auto",
        description="Longest reply in tokens, with its reasoning. `auto` is 256, or for a model that thinks, "
        "its budget (by default 4,096) and 1,024 more.",
    )
    thinking: bool | Annotated[int, Field(ge=1, le=10**6)] | Effort | Auto = Field(
        "auto",
        description="Whether the model reasons before it answers: `false`, `true`, an effort from `minimal` "
        "to `xhigh`, or a budget of tokens. `auto` is the base model's own default.",
    )
    eval_every: int = Field(10, ge=1, description="Steps between held-out evaluations.")
    seed: int = Field(0, ge=0, lt=2**63, description="The seed for task order, sampling and the adapter.")
    temperature: float = Field(1.0, ge=0.05, le=2, description="Sampling temperature in training.")
    top_p: float = Field(1.0, description="It must be 1, because a lower value biases the gradient.")
    learning_rate: Annotated[float, Field(gt=0, le=1)] | Auto = Field(
        "auto", description="AdamW's learning rate."
    )
    learning_rate_multiplier: float = Field(
        1.0, gt=0, le=100, description="A factor on the automatic learning rates."
    )
    warmup_learning_rate: Annotated[float, Field(gt=0, le=1)] | Auto = Field(
        "auto", description="The learning rate during the warm-up."
    )
    advantage: Literal["auto", "center", "deviation", "mean"] = Field(
        "auto",
        description="How advantages are scaled. `center` subtracts the group's mean reward. `deviation` "
        "also divides by its standard deviation, as GRPO does. `mean` divides by the mean "
        "absolute reward instead.",
    )
    clip_low: Annotated[float, Field(gt=0, le=1)] | Auto = Field(
        "auto", description="How far below 1 the importance ratio is clipped."
    )
    clip_high: Annotated[float, Field(gt=0, le=100)] | Auto = Field(
        "auto", description="How far above 1 the importance ratio is clipped."
    )
    method: Literal["lora", "full"] = Field(
        "lora", description="`lora` trains an adapter, and `full` trains all parameters."
    )
    lora_rank: int = Field(16, ge=1, le=512, description="The rank of the LoRA adapter.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="The type of the learner's base weights, `float32` or `bfloat16`."
    )
    quantize: Literal["none", "4bit"] = Field(
        "none",
        description="`4bit` holds the learner's frozen weights in 4 bits (QLoRA), and trains on-policy.",
    )
    zero_stage: Literal["auto", 0, 1, 2, 3] = Field(
        "auto", description="DeepSpeed's ZeRO stage, from 0 to 3."
    )
    offload: Literal["auto", "none", "optimizer", "all"] = Field(
        "auto", description="What moves from the GPU to the host's memory."
    )
    activation_checkpointing: bool | Auto = Field(
        "auto", description="Recompute activations in the backward pass, to save memory."
    )
    max_staleness: int = Field(
        4,
        ge=0,
        le=64,
        description="How far off-policy training may go. A group sampled more than this many steps ago is "
        "dropped.",
    )
    kl: float = Field(0.0, ge=0, description="Weight of a KL penalty against the job's starting point.")
    beta: Annotated[float, Field(gt=0, le=100)] | Auto = Field(
        "auto", description="How closely DPO and KTO keep to the job's starting point. `auto` is 0.1."
    )
    desirable_weight: Annotated[float, Field(gt=0, le=1000)] | Auto = Field(
        "auto", description="What a good reply weighs in KTO, against a bad one. `auto` balances each batch."
    )

    @field_validator("top_p")
    @classmethod
    def _whole_distribution(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError("top_p below 1 biases the gradient; remove it, or lower temperature instead")
        return top_p

    @field_validator("algorithm")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in ALGORITHMS:
            raise ValueError(f"{name!r:.100} is no known algorithm; use one of {', '.join(ALGORITHMS)}")
        return name

    @model_validator(mode="after")
    def _settings_fit_the_algorithm(self) -> Self:
        defaults = ALGORITHMS[self.algorithm]
        for key, unset in (("algorithm", "default"), ("clip_low", "auto"), ("clip_high", "auto")):
            if self.objective == "supervised" and getattr(self, key) != unset:
                raise ValueError(f'{key} is for RL, and objective = "supervised" does none; remove one')
        if self.learns_from != "rewards":
            self._fit_without_rewards()
        elif self.beta != "auto":
            raise ValueError('beta is for algorithm = "dpo" or "kto"; for a KL penalty in RL, set kl')
        for key in ("advantage", "clip_low", "clip_high", "beta", "desirable_weight"):
            own = getattr(defaults, key)
            if getattr(self, key) not in ("auto", own) and (own is None or key in defaults.fixed):
                why = f"has no {key}" if own is None else f'is defined by {key} = "{own}"'
                raise ValueError(f'algorithm = "{self.algorithm}" {why}; remove {key}, or choose another')
        return self

    def _fit_without_rewards(self) -> None:
        for is_set, why in (
            (self.kl, "has no KL penalty; remove kl"),
            (self.temperature != 1, "compares probabilities at temperature 1; remove temperature"),
            (self.warmup not in ("auto", 0), "has no warm-up; start from a supervised job's version instead"),
        ):
            if is_set:
                raise ValueError(f'algorithm = "{self.algorithm}" {why}')
        self.warmup = 0
        if self.learns_from == "teacher" and "group_size" not in self.model_fields_set:
            self.group_size = 2  # a trajectory needs no rivals, and a new prompt teaches more

    @model_validator(mode="after")
    def _offload_has_its_stage(self) -> Self:
        least = {"optimizer": 2, "all": 3}.get(self.offload, 0)
        if self.zero_stage != "auto" and self.zero_stage < least:
            raise ValueError(f'offload = "{self.offload}" needs zero_stage = {least}; set that, or remove it')
        return self

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        if self.quantize == "none":
            return self
        if "max_staleness" not in self.model_fields_set:
            self.max_staleness = 0
            self.model_fields_set.discard("max_staleness")  # a sweep's other runs may not be quantized
        for conflicts, why in (
            (self.method == "full", 'freezes the weights, and method = "full" trains them'),
            (self.zero_stage == 3, "keeps the weights whole, and zero_stage = 3 shards them"),
            (self.offload == "all", 'keeps the weights on the device, and offload = "all" moves them'),
            (self.max_staleness, f"trains on-policy, and max_staleness = {self.max_staleness} does not"),
        ):
            if conflicts:
                raise ValueError(f'quantize = "{self.quantize}" {why}; remove one')
        return self

    @model_validator(mode="after")
    def _budget_leaves_room(self) -> Self:
        budget = reasoning_budget(self.thinking)
        if budget and self.max_tokens != "auto" and self.max_tokens <= budget:
            raise ValueError(
                f"thinking may take {budget} tokens, which leaves none of max_tokens = {self.max_tokens} "
                "for the answer; raise max_tokens, or remove it"
            )
        return self

    @property
    def reply_tokens(self) -> int:
        """`max_tokens`, before any room that the sampler adds for a model that thinks."""
        return REPLY_TOKENS if self.max_tokens == "auto" else self.max_tokens

    @property
    def learns_from(self) -> str:
        return ALGORITHMS[self.algorithm].learns_from

    @property
    def needs_reference(self) -> bool:
        """Whether the learner also runs the version that the job starts from."""
        return bool(self.kl) or (self.learns_from == "preferences" and not self.fits_a_judge)

    @property
    def fits_a_judge(self) -> bool:
        return self.algorithm == "judge"

    @property
    def preference_beta(self) -> float:
        return (ALGORITHMS[self.algorithm].beta or 0.0) if self.beta == "auto" else self.beta

    @property
    def advantage_scale(self) -> str:
        own = ALGORITHMS[self.algorithm].advantage or "auto"
        return own if self.advantage == "auto" else self.advantage

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        defaults = ALGORITHMS[self.algorithm]
        low = defaults.clip_low if self.clip_low == "auto" else self.clip_low
        high = defaults.clip_high if self.clip_high == "auto" else self.clip_high
        return 1 - (low or 1), 1 + (high or math.inf)

    @property
    def most_warmup_steps(self) -> int:
        return MOST_AUTOMATIC_WARMUP if self.warmup == "auto" else self.warmup
