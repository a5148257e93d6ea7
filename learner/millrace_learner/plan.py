"""The settings left at "auto", chosen from the model and the hardware."""

import math
from typing import Any

import torch

from millrace_schemas.job import Choice
from millrace_schemas.job_spec import TrainSpec

MEASURED_RATE, MEASURED_WIDTH = 1e-4, 576
IMITATION_FACTOR = 8  # a demonstration's gradient has no sampling noise, so it bears a longer step
CPU_ACTIVATION_BYTES = 1.5 * 2**30
GPU_ACTIVATION_SHARE = 0.25


def choose_learning_rate(train: TrainSpec, width: int) -> Choice:
    if train.learning_rate != "auto":
        return Choice("learning_rate", train.learning_rate, "as set")
    return _automatic_rate("learning_rate", train.objective == "supervised", width)


def choose_warmup_rate(train: TrainSpec, width: int) -> Choice:
    if train.warmup_learning_rate != "auto":
        return Choice("warmup_learning_rate", train.warmup_learning_rate, "as set")
    return _automatic_rate("warmup_learning_rate", True, width)


def _automatic_rate(name: str, imitating: bool, width: int) -> Choice:
    rate = MEASURED_RATE * (IMITATION_FACTOR if imitating else 1) * min(1, math.sqrt(MEASURED_WIDTH / width))
    return Choice(name, float(f"{rate:.2g}"), f"for LoRA on a model {width} wide")


def choose_groups_per_step(train: TrainSpec, on_gpu: bool) -> Choice:
    if train.groups_per_step != "auto":
        return Choice("groups_per_step", train.groups_per_step, "as set")
    if on_gpu:
        return Choice("groups_per_step", 32, "a GPU makes a steadier batch cheap")
    return Choice("groups_per_step", 8, "keeps a step short on a CPU")


def choose_zero_stage(train: TrainSpec) -> Choice:
    return Choice(
        "zero_stage", 0, "one rank has nothing to shard" if train.zero_stage == "auto" else "as set"
    )


def choose_pack_tokens(model: Any) -> Choice:
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    token_bytes = config.num_hidden_layers * (14 * config.hidden_size + 4 * inner) * model.dtype.itemsize
    room = (
        torch.cuda.mem_get_info()[0] * GPU_ACTIVATION_SHARE
        if model.device.type == "cuda"
        else CPU_ACTIVATION_BYTES
    )
    tokens = min(16384, max(128, int(room // token_bytes)))
    return Choice(
        "pack_tokens", tokens, f"about {tokens * token_bytes / 2**30:.1f} GiB of activations a pass"
    )
