"""The settings left at "auto", chosen from the model and the hardware."""

import math
from typing import Any

from millrace_learner.autoconfig.memory import shape_from
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.job_progress import Choice
from millrace_services.placement.activations import Activations, always_recomputes
from millrace_services.placement.learner_memory import (
    Budget,
    MemoryLayout,
    gib,
    is_roomy,
    on_each_rank,
)

MEASURED_WIDTH = 576
RL_RATES = {"lora": 1e-4, "full": 1e-5}
# A demonstration's gradient has no sampling noise, so it bears a longer step.
IMITATION_RATES = {"lora": 8e-4, "full": 1e-4}


def choose_learning_rate(train: TrainSpec, width: int) -> Choice:
    if train.learning_rate != "auto":
        return Choice("learning_rate", train.learning_rate, "as set")
    return _automatic_rate(
        "learning_rate", train, train.objective == "supervised" or train.fits_a_judge, width
    )


def choose_warmup_rate(train: TrainSpec, width: int) -> Choice:
    if train.warmup_learning_rate != "auto":
        return Choice("warmup_learning_rate", train.warmup_learning_rate, "as set")
    return _automatic_rate("warmup_learning_rate", train, True, width)


def _automatic_rate(name: str, train: TrainSpec, imitating: bool, width: int) -> Choice:
    measured = (IMITATION_RATES if imitating else RL_RATES)[train.method]
    rate = measured * min(1, math.sqrt(MEASURED_WIDTH / width)) * train.learning_rate_multiplier
    trained = "LoRA on" if train.method == "lora" else "all parameters of"
    return Choice(name, float(f"{rate:.2g}"), f"for {trained} a model {width} wide")


def choose_groups_per_step(train: TrainSpec, on_gpu: bool) -> Choice:
    if train.groups_per_step != "auto":
        return Choice("groups_per_step", train.groups_per_step, "as set")
    if on_gpu:
        return Choice("groups_per_step", 32, "a GPU makes a steadier batch cheap")
    return Choice("groups_per_step", 8, "keeps a step short on a CPU")


def explain_layout(layout: MemoryLayout, budget: Budget) -> list[Choice]:
    train = budget.train
    if train.zero_stage != "auto":
        why = "as set"
    elif train.method == "lora" and not layout.zero_stage:
        why = "an adapter's state is too small to shard"
    else:
        why = "the fastest with memory to spare" if is_roomy(layout, budget) else "memory is short"
    estimate = f"about {gib(budget.needed(layout))}{on_each_rank(budget)}, of {gib(budget.machine.free)} free"
    choices = [Choice("zero_stage", layout.zero_stage, f"{why}; {estimate}")]
    if layout.offload != "none":
        why = "the GPU's memory is too small without" if train.offload == "auto" else "as set"
        choices.append(
            Choice("offload", layout.offload, f"{why}; {gib(budget.host_needed(layout))} on the host")
        )
    return choices


def choose_recomputing(layout: MemoryLayout, budget: Budget) -> Choice:
    name, wish = "activation_checkpointing", budget.train.activation_checkpointing
    if wish != "auto":
        return Choice(name, "on" if wish else "off", "as set")
    if always_recomputes(layout, budget):
        return Choice(name, "on", "the weights and their state take over half of the memory")
    return Choice(name, "as needed", "only a sequence longer than a pack recomputes")


def choose_pack_tokens(
    config: Any, layout: MemoryLayout, budget: Budget, recomputing: bool, fused: bool = False
) -> Choice:
    taken = Activations(shape_from(config), budget, layout, fused, recomputing)
    tokens = taken.pack_tokens
    return Choice("pack_tokens", tokens, f"about {gib(taken.of(tokens))} of activations a pass")
