"""What a learner's pass takes beside the weights and their state, and so how many tokens a pack holds."""

from typing import NamedTuple

from millrace_schemas.config.train import TrainSpec
from millrace_services.placement.learner_memory import (
    FLOAT_BYTES,
    ROOMY_SHARE,
    TIGHT_SHARE,
    Budget,
    MemoryLayout,
)
from millrace_services.placement.shape import Shape

HALF_BYTES = 2
PROMPT_TOKENS = 8192
GPU_SHARE = 0.25  # of what the weights and their state leave of a card
CPU_BYTES = 1.5 * 2**30
CPU_KEPT_KEYS = 768  # a CPU keeps the attention weights of so many first tokens
LEAST_PACK, LARGEST_PACK = 128, 16384


def long_trajectory(shape: Shape, train: TrainSpec) -> int:
    """The tokens that the learner and the sampler must both have room for."""
    return min(shape.context, PROMPT_TOKENS + train.reply_tokens)


def always_recomputes(layout: MemoryLayout, budget: Budget) -> bool:
    if (wish := budget.train.activation_checkpointing) != "auto":
        return wish
    memory = budget.machine.card or budget.machine.free
    return budget.needed(layout) + _cast_weights(budget) > ROOMY_SHARE * memory


class Activations(NamedTuple):
    shape: Shape
    budget: Budget
    layout: MemoryLayout
    fused: bool
    recomputing: bool

    def of(self, tokens: int) -> int:
        """Bytes at the peak of a pass."""
        kept = 0 if self.budget.machine.on_gpu or self.recomputing else min(tokens, CPU_KEPT_KEYS)
        attention_weights = self._itemsize * self.shape.layers * self.shape.heads * kept**2 // 2
        return self._fixed + tokens * self._per_token + attention_weights

    def tokens_in(self, room: float) -> int:
        return max(0, int((room - self._fixed) // self._per_token))

    @property
    def oversized(self) -> "Activations":
        """Of a sequence that is longer than a pack."""
        return self._replace(recomputing=self.budget.train.activation_checkpointing is not False)

    @property
    def pack_tokens(self) -> int:
        """On a GPU it goes by the whole card, so it is the same whether or not vLLM has started there."""
        budget, machine = self.budget, self.budget.machine
        needed = budget.needed(self.layout) + self._fixed
        if machine.on_gpu:
            sampler = HALF_BYTES * budget.parameters if budget.ranks == 1 else 0  # it may share the card
            share = GPU_SHARE * ((machine.card or machine.free) - needed - sampler)
            reserved = self.oversized.of(long_trajectory(self.shape, budget.train)) - self._fixed
            room = min(max(share, reserved), TIGHT_SHARE * machine.free - needed)
        else:
            room = min(CPU_BYTES, (machine.free - needed) / 2)
        return min(LARGEST_PACK, max(LEAST_PACK, int(room // self._per_token)))

    @property
    def _itemsize(self) -> int:
        return HALF_BYTES if self.budget.machine.dtype.value == "bfloat16" else FLOAT_BYTES

    @property
    def _fixed(self) -> int:
        """Copies of weights: a layer as it is cast or unpacked, and the embeddings under ZeRO 3."""
        shape, budget = self.shape, self.budget
        layer = self._itemsize * shape.in_layers // shape.layers
        gathered = budget.itemsize * (shape.parameters - shape.in_layers) * (self.layout.zero_stage == 3)
        return layer + gathered + (0 if self.recomputing else _cast_weights(budget))

    @property
    def _per_token(self) -> int:
        """What the layers save for the backward pass, and as much again for the gradients in one of them."""
        shape, size = self.shape, self._itemsize
        width, queries, keys = shape.width, shape.heads * shape.head, shape.kv_heads * shape.head
        layer = size * 2 * (queries + keys)  # attention's three inputs and its output
        layer += FLOAT_BYTES * (queries + keys) * shape.normalizes_heads
        if self.fused:  # each norm's output, and the MLP's gate and up
            layer += size * 2 * (width + shape.inner)
        else:
            # Each norm's input and output, and the MLP's gate, activation, up and product.
            layer += (FLOAT_BYTES + size) * 2 * width + size * 4 * shape.inner
            layer += size * 2 * shape.experts * width  # a token is copied to its experts, and back
            if size != FLOAT_BYTES:  # each projection keeps a cast of its input, for an adapter in float32
                cast = FLOAT_BYTES if self.budget.train.method == "lora" else size
                layer += cast * (5 * width + queries + shape.inner * (not shape.experts))
        return layer + (shape.layers * size * width + layer if self.recomputing else shape.layers * layer)


def _cast_weights(budget: Budget) -> int:
    """Trained weights are cast to bfloat16 for each product, and the backward pass keeps the copies."""
    casts = budget.train.method == "full" and budget.machine.dtype.value == "bfloat16"
    return HALF_BYTES * budget.parameters * casts
