"""What a job takes on each of a learner's ranks, and the layout that makes it fit."""

from typing import NamedTuple

from millrace_schemas.codec import Stored
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError
from millrace_schemas.records.job_progress import Choice

FLOAT_BYTES = 4  # whatever is trained is float32
MOMENT_BYTES = 8
ZERO_BYTES = 8  # ZeRO's own flat copies of the weights and of the gradient
QUANTIZED_BYTES = 1 / 2 + FLOAT_BYTES / 64  # 4 bits, and a scale for each 64 weights
ROOMY_SHARE = 0.5  # of free memory; the rest is for activations, and for an engine on the same machine
TIGHT_SHARE = 0.9


class MemoryLayout(NamedTuple):
    """Where the weights, the gradient and the optimizer's state lie."""

    zero_stage: int
    offload: str = "none"


# Each fastest first.
ON_DEVICE = [MemoryLayout(1), MemoryLayout(0), MemoryLayout(2), MemoryLayout(3)]
OFFLOADED = [MemoryLayout(2, "optimizer"), MemoryLayout(3, "optimizer"), MemoryLayout(3, "all")]


class FreeMemory(Stored):
    on_gpu: bool
    dtype: Choice
    free: int  # on one rank's device
    host_free: int  # one rank's share
    card: int = 0  # all of a GPU's memory, of which vLLM may have taken its part already


class Budget(NamedTuple):
    """Activations are left out: packs shrink until they fit."""

    train: TrainSpec
    machine: FreeMemory
    ranks: int
    parameters: int
    trained: int
    base_is_loaded: bool = False
    narrow: bool = False  # whether frozen weights are held in bfloat16, though multiplied in float32
    in_layers: int = 0  # the parameters that `quantize` applies to

    @property
    def itemsize(self) -> int:
        half = self.train.method == "lora" and self.machine.dtype.value == "bfloat16"
        return FLOAT_BYTES // 2 if half else FLOAT_BYTES

    def needed(self, layout: MemoryLayout) -> int:
        """On each rank's device."""
        kept, offloaded = self._parts(layout)
        return kept if self.machine.on_gpu else kept + offloaded

    def host_needed(self, layout: MemoryLayout) -> int:
        """A rank reads the whole model before ZeRO 3 shards it, and keeps what it has quantized."""
        whole = layout.zero_stage == 3 or (self.machine.on_gpu and self.train.quantize != "none")
        return self._parts(layout)[1] + whole * self.parameters * self.itemsize

    def _parts(self, layout: MemoryLayout) -> tuple[int, int]:
        """Bytes on the device, and bytes offloaded."""
        stage, lora = layout.zero_stage, self.train.method == "lora"
        frozen = 0 if not lora or (self.base_is_loaded and stage < 3) else self.parameters * self.itemsize
        frozen //= 2 if self.narrow and stage < 3 else 1
        if frozen and self.train.quantize != "none":
            frozen -= int(self.in_layers * (self.itemsize - QUANTIZED_BYTES))
        weights = (frozen + self.trained * FLOAT_BYTES) // (self.ranks if stage == 3 else 1)
        gradient = self.trained * FLOAT_BYTES // (self.ranks if stage >= 2 else 1)
        state = (
            self.trained * (MOMENT_BYTES + ZERO_BYTES) // self.ranks if stage else self.trained * MOMENT_BYTES
        )
        reference = self.trained * FLOAT_BYTES if self.train.needs_reference else 0
        offloaded = {"none": 0, "optimizer": state, "all": state + gradient + weights}[layout.offload]
        return weights + gradient + state + reference - offloaded, offloaded


def choose_layout(budget: Budget) -> MemoryLayout:
    """The fastest that leaves room to spare, or else the smallest. It offloads only as a last resort."""
    train = budget.train
    possible = [each for each in ON_DEVICE + OFFLOADED if train.quantize == "none" or each.zero_stage < 3]
    allowed = [
        each
        for each in possible
        if train.zero_stage in ("auto", each.zero_stage) and train.offload in ("auto", each.offload)
    ]
    if layout := _best(allowed, budget):
        return layout
    if other := _best(possible, budget):
        fix = f"set zero_stage = {other.zero_stage}" + f' and offload = "{other.offload}"' * (
            train.offload not in ("auto", other.offload)
        )
    elif train.method == "full":
        fix = 'set method = "lora", add ranks, or use a smaller base model'
    elif train.quantize == "none":
        fix = 'set quantize = "4bit", add ranks, or use a smaller base model'
    else:
        fix = "remove quantize and add ranks, or use a smaller base model"
    least, machine = min(allowed, key=budget.needed), budget.machine
    needs, free, kind = budget.needed(least) / TIGHT_SHARE, machine.free, "memory"
    if needs <= free:
        needs, free, kind = budget.host_needed(least), machine.host_free, "host memory"
    raise MillraceError(
        f'method = "{train.method}" on {budget.parameters / 1e6:,.0f} million parameters needs about '
        f"{gib(needs)} of {kind}{on_each_rank(budget)}, and {gib(free)} is free; {fix}"
    )


def _best(layouts: list[MemoryLayout], budget: Budget) -> MemoryLayout | None:
    if budget.train.method == "lora":  # an adapter's state is too small to be worth sharding
        layouts = sorted(layouts, key=lambda each: each.zero_stage)
    fitting = [
        each
        for each in layouts
        if budget.needed(each) <= TIGHT_SHARE * budget.machine.free
        and budget.host_needed(each) <= budget.machine.host_free
    ]
    fitting = [each for each in fitting if each in ON_DEVICE] or fitting
    roomy = (each for each in fitting if is_roomy(each, budget))
    return next(roomy, min(fitting, key=budget.needed, default=None))


def is_roomy(layout: MemoryLayout, budget: Budget) -> bool:
    return budget.needed(layout) <= ROOMY_SHARE * budget.machine.free


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def on_each_rank(budget: Budget) -> str:
    return f" on each of {budget.ranks} ranks" if budget.ranks > 1 else ""
