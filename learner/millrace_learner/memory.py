"""Whether a job fits, worked out from the model's configuration before any weight is read."""

from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from millrace_schemas.errors import MillraceError
from millrace_schemas.job_spec import TrainSpec
from millrace_services.hardware import free_memory

FULL_BYTES = 16  # for each parameter: itself, its gradient and two moments, in float32
ZERO_BYTES = 8  # ZeRO's own flat copies of the weights and of the gradient
REFERENCE_BYTES = 4


class Budget(NamedTuple):
    """Activations are left out: packs shrink until they fit."""

    train: TrainSpec
    parameters: int
    dtype: torch.dtype
    free: int

    @classmethod
    def measure(cls, config: Any, train: TrainSpec, dtype: str) -> "Budget":
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else free_memory()
        return cls(train, parameters, getattr(torch, dtype), free)

    def needed(self, zero_stage: int) -> int:
        if self.train.method == "lora":
            return self.parameters * self.dtype.itemsize
        extra = (ZERO_BYTES if zero_stage else 0) + (REFERENCE_BYTES if self.train.kl else 0)
        return self.parameters * (FULL_BYTES + extra)

    def require(self, zero_stage: int) -> None:
        if self.needed(zero_stage) <= self.free:
            return
        if self.needed(0) <= self.free:
            fix = "set zero_stage = 0"
        elif self.train.method == "full":
            fix = 'set method = "lora", or use a smaller base model'
        else:
            fix = "use a smaller base model"
        raise MillraceError(
            f'method = "{self.train.method}" on {self.parameters / 1e6:,.0f} million parameters needs about '
            f"{self.needed(zero_stage) / 2**30:.1f} GiB of memory, "
            f"and {self.free / 2**30:.1f} GiB is free; {fix}"
        )
