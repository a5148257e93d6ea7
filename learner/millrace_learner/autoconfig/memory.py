"""The memory that is free, and a model's exact size, before any weight is read."""

import gc
from typing import Any

import torch

from millrace_learner.distributed.ranks import Ranks
from millrace_schemas.config.train import TrainSpec
from millrace_services.architectures.adapter_targets import expert_targets, linear_targets
from millrace_services.architectures.loading import model_class
from millrace_services.placement.learner_memory import FreeMemory
from millrace_services.placement.shape import Shape, shape_of
from millrace_services.process.hardware import choose_dtype
from millrace_services.process.memory import free_memory


class Machine(FreeMemory):
    @classmethod
    def measure(cls, train: TrainSpec, ranks: Ranks) -> "Machine":
        """The least of each over all ranks, so that they come to the same plan."""
        on_gpu, host_free = torch.cuda.is_available(), free_memory() // ranks.place.local_size
        dtype = choose_dtype(train.dtype, torch.cuda.is_bf16_supported(False) if on_gpu else None)
        torch.cuda.empty_cache()
        free, card = torch.cuda.mem_get_info() if on_gpu else (host_free, 0)
        found = ranks.gather(cls(on_gpu, dtype, free, host_free, card))
        return cls(
            on_gpu,
            max((each.dtype for each in found), key=lambda each: each.value == "float32"),
            min(each.free for each in found),
            min(each.host_free for each in found),
            min(each.card for each in found),
        )


def count_parameters(config: Any, lora_rank: int | None) -> tuple[int, int]:
    """The model's, and those that are trained."""
    with torch.device("meta"):
        model = model_class(config).from_config(config, trust_remote_code=False)
    if lora_rank is None:
        return model.num_parameters(), model.num_parameters()
    linear = sum(sum(each.weight.shape) for each in linear_targets(model).values())
    experts = sum(len(each) * sum(each.shape[1:]) for each in expert_targets(model).values())
    return model.num_parameters(), lora_rank * (linear + experts)


def shape_from(config: Any) -> Shape:
    """A config's class knows its own names for these two."""
    text = config.get_text_config()
    return shape_of(
        text.to_dict() | {"hidden_size": text.hidden_size, "num_hidden_layers": text.num_hidden_layers}
    )


def return_memory() -> None:
    gc.collect()  # a model is full of reference cycles
    torch.cuda.empty_cache()
