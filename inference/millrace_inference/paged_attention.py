"""Attention for one flat row of new tokens, over the slots that each one's sequence holds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "millrace_paged"

# Costs in query-key pairs: of one more attention call, and of gathering one key.
CALL_COST = {"cpu": 2_000, "cuda": 500_000}
GATHER_COST = 8


class Run(NamedTuple):
    """The last `new` of a sequence's slots are computed in this pass."""

    slots: list[int]
    new: int


@dataclass
class Block:
    queries: slice
    key_slots: Tensor
    distance_QK: Tensor  # how far back each key lies; negative where the query cannot see it
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int) -> Tensor:
        if window not in self.masks:
            visible = self.distance_QK >= 0
            self.masks[window] = (visible & (self.distance_QK < window) if window else visible).repeat(
                repeats, 1
            )
        return self.masks[window]


@dataclass
class Pass:
    store_L2SHD: Tensor  # layer, key or value, slot, head, dimension
    new_slots: Tensor
    blocks: list[Block]


def plan_blocks(runs: list[Run], device: torch.device) -> list[Block]:
    """Joins neighbouring runs into one call wherever their shared keys make that cheaper."""

    def cost(queries: int, keys: int) -> int:
        return (queries + GATHER_COST) * keys + CALL_COST[device.type]

    blocks: list[Block] = []
    members: list[Run] = []
    keys: set[int] = set()
    start = queries = 0
    for run in runs:
        joined = len(keys) + len(run.slots) - len(keys.intersection(run.slots))
        if members and cost(queries + run.new, joined) > cost(queries, len(keys)) + cost(
            run.new, len(run.slots)
        ):
            blocks.append(_block(members, keys, slice(start, start + queries), device))
            members, keys, start, queries = [], set(), start + queries, 0
        members.append(run)
        keys.update(run.slots)
        queries += run.new
    return [*blocks, _block(members, keys, slice(start, start + queries), device)]


def _block(runs: list[Run], keys: set[int], queries: slice, device: torch.device) -> Block:
    key_slots = np.array(sorted(keys))
    distance = np.full((queries.stop - queries.start, len(keys)), -1, dtype=np.int32)
    row = 0
    for run in runs:
        positions = np.arange(len(run.slots))
        distance[row : row + run.new, key_slots.searchsorted(run.slots)] = (
            positions[-run.new :, None] - positions
        )
        row += run.new
    return Block(queries, torch.from_numpy(key_slots).to(device), torch.from_numpy(distance).to(device))


def _attend(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    _mask: None,
    *,
    paged: Pass,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    keys_SHD, values_SHD = paged.store_L2SHD[module.layer_idx]
    keys_SHD[paged.new_slots] = key_1HTD[0].transpose(0, 1)
    values_SHD[paged.new_slots] = value_1HTD[0].transpose(0, 1)
    _one, heads, tokens, size = query_1HTD.shape
    key_heads = key_1HTD.shape[1]
    output_THD = query_1HTD.new_empty(tokens, heads, size)
    for block in paged.blocks:
        # Query heads that share a key head become extra rows, so keys are not repeated.
        query = query_1HTD[:, :, block.queries].reshape(1, key_heads, -1, size)
        key = keys_SHD.index_select(0, block.key_slots).transpose(0, 1)[None]
        value = values_SHD.index_select(0, block.key_slots).transpose(0, 1)[None]
        mask = block.mask(sliding_window, heads // key_heads)
        if softcap:
            scores = torch.tanh(query @ key.mT * (scaling / softcap)) * softcap
            mixed = scores.masked_fill_(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value) @ value
        else:
            mixed = scaled_dot_product_attention(query, key, value, mask, scale=scaling)
        output_THD[block.queries] = mixed.reshape(heads, -1, size).transpose(0, 1)
    return output_THD[None], None


AttentionInterface.register(NAME, _attend)
