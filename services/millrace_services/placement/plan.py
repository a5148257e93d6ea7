"""Which GPUs train and which sample, and how one GPU is shared."""

import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError
from millrace_services.placement.activations import Activations, always_recomputes, long_trajectory
from millrace_services.placement.gpus import MOST_GPUS, Gpus
from millrace_services.placement.learner_memory import (
    TIGHT_SHARE,
    Budget,
    FreeMemory,
    MemoryLayout,
    choose_layout,
    gib,
)
from millrace_services.placement.sampler_memory import GIB, SamplerMemory, embedded_memory, sampler_memory
from millrace_services.placement.shape import Shape
from millrace_services.placement.workload import Workload
from millrace_services.process.hardware import choose_dtype

USABLE_SHARE = 0.92
CONTEXT_BYTES = 3 * GIB // 2  # what CUDA and NCCL take in a process
AMPLE_CACHE_TOKENS = 2**17  # with less, so few sequences decode at once that splitting the model is faster
TENSOR_PARALLEL = (1, 2, 4, 8)


class DoesNotFit(MillraceError):
    pass


class GpuSplit(NamedTuple):
    """On a machine with one GPU, the one rank and the one replica share it."""

    ranks: int
    replicas: int
    tensor_parallel: int = 1

    @classmethod
    def even(cls, gpus: int) -> "GpuSplit":
        return cls(max(1, gpus // 2), gpus - gpus // 2)

    def __str__(self) -> str:
        ranks = f"{self.ranks} learner rank" + "s" * (self.ranks > 1)
        replicas = f"{self.replicas} replica" + "s" * (self.replicas > 1)
        return f"{ranks} and {replicas}" + f" of {self.tensor_parallel} GPUs" * (self.tensor_parallel > 1)


class Placement(NamedTuple):
    split: GpuSplit
    budget: Budget
    layout: MemoryLayout
    learner: int  # bytes on each of its GPUs, with activations
    longest: int  # tokens in a trajectory that the learner has room for
    sampler: SamplerMemory


def place(work: Workload, gpus: Gpus) -> Placement:
    """Training and sampling cost about the same, so it takes the most even split that runs at full speed."""
    plans, refusals = [], []
    for split in _splits(work, gpus.count):
        try:
            plans.append(plan_for(work, gpus, split))
        except DoesNotFit as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[0]
    return min(
        plans,
        key=lambda each: (each.layout.offload != "none", each.sampler.cache_tokens < AMPLE_CACHE_TOKENS),
    )


def plan_for(work: Workload, gpus: Gpus, split: GpuSplit) -> Placement:
    train, shape, free = work.train, work.shape, gpus.memory - CONTEXT_BYTES
    dtype = choose_dtype(train.dtype, gpus.bfloat16)
    machine = FreeMemory(True, dtype, free, gpus.host // split.ranks, gpus.memory)
    budget = budget_of(shape, train, machine, split.ranks)
    try:
        layout = choose_layout(budget)
    except MillraceError as error:
        raise DoesNotFit(str(error).partition(";")[0]) from error
    fused = train.method == "lora" and layout.zero_stage < 3 and not shape.experts
    passes = Activations(shape, budget, layout, fused, always_recomputes(layout, budget))
    needed, tokens = budget.needed(layout), long_trajectory(shape, train)
    least = (needed + passes.oversized.of(tokens)) / TIGHT_SHARE  # the rest is lost to fragments
    if least > free:
        raise DoesNotFit(
            f"the learner needs about {gib(least)} for a trajectory of {tokens:,} tokens, "
            f"and {gib(free)} is free"
        )
    usual = (needed + passes.of(passes.pack_tokens)) / TIGHT_SHARE
    learner = CONTEXT_BYTES + min(free, math.ceil(max(least, usual)))
    if gpus.count == 1:  # it also has what vLLM is never given
        free = min(free, learner - CONTEXT_BYTES + int((1 - USABLE_SHARE) * gpus.memory))
    longest = passes.oversized.tokens_in(TIGHT_SHARE * free - needed)
    sampler = sampler_beside(learner if gpus.count == 1 else 0, work, gpus, split.tensor_parallel)
    if not sampler.fits:
        beside = f" beside a learner of {gib(learner)}" if gpus.count == 1 else ""
        raise DoesNotFit(
            f"vLLM gets {gib(sampler.total)} of a GPU{beside}, and needs "
            f"{gib(sampler.total - sampler.cache)} and then a KV cache"
        )
    return Placement(split, budget, layout, learner, min(longest, shape.context), sampler)


def budget_of(shape: Shape, train: TrainSpec, machine: FreeMemory, ranks: int) -> Budget:
    trained = shape.adapter * train.lora_rank if train.method == "lora" else shape.parameters
    return Budget(train, machine, ranks, shape.parameters, trained, in_layers=shape.in_layers)


def sampler_beside(learner: int, work: Workload, gpus: Gpus, tensor_parallel: int) -> SamplerMemory:
    helpers = CONTEXT_BYTES * bool(work.helpers)  # they share one process
    helpers += sum(
        embedded_memory(each, gpus.engine_itemsize, long_trajectory(each, work.train))
        for each in work.helpers
    )
    total = max(0, int(USABLE_SHARE * gpus.memory) - learner - helpers)
    return sampler_memory(work, total, gpus.memory, tensor_parallel, gpus.engine_itemsize)


def remedies(work: Workload, gpus: Gpus) -> list[str]:
    """Changes that would each make it fit."""

    def with_train(**changes: Any) -> Workload:
        return work.model_copy(update={"train": work.train.model_copy(update=changes)})

    train = work.train
    chosen = [
        key
        for key in ("zero_stage", "offload", "dtype", "activation_checkpointing")
        if getattr(train, key) != "auto"
    ]
    elsewhere = "give the judges and the teacher a base_url"
    if train.learns_from == "teacher":
        elsewhere = "use a teacher of the student's base model, and give any judge a base_url"
    changes = {
        'set method = "lora"': with_train(method="lora"),
        f"remove {' and '.join(chosen)}": with_train(**dict.fromkeys(chosen, "auto")),
        "remove quantize": with_train(quantize="none"),  # so that ranks can shard the weights
        "set lora_rank = 8": with_train(lora_rank=8),
        elsewhere: work.model_copy(update={"helpers": []}),
    }
    if train.zero_stage == "auto":
        changes['set offload = "optimizer"'] = with_train(offload="optimizer")
    if train.zero_stage != 3 and train.offload != "all" and not _fits(with_train(method="lora"), gpus):
        advice = "set " + 'method = "lora" and ' * (train.method == "full") + 'quantize = "4bit"'
        changes[advice] = with_train(method="lora", quantize="4bit")
    found = [advice for advice, changed in changes.items() if _fits(changed, gpus)]
    for count in range(gpus.count + 1, MOST_GPUS + 1):
        if _fits(work, replace(gpus, count=count, host=gpus.host * count // gpus.count)):
            return [*found, f"use {count} of these GPUs"]
    return [*found, "use larger GPUs or a smaller base model"]


def _fits(work: Workload, gpus: Gpus) -> bool:
    with contextlib.suppress(DoesNotFit):
        return bool(place(work, gpus))
    return False


def _splits(work: Workload, gpus: int) -> list[GpuSplit]:
    """The most even first, and then those with the least tensor parallelism."""
    splits = [
        GpuSplit(gpus - replicas * each, replicas, each)
        for each in filter(work.shape.splits_into, TENSOR_PARALLEL)
        for replicas in range((gpus - 1) // each, 0, -1)
    ]
    return sorted(splits, key=lambda each: abs(2 * each.ranks - gpus)) or [GpuSplit(1, 1)]
