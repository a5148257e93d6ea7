"""Attention in which each node of a pack sees its ancestors, skipping keys that a block cannot see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from millrace_learner.packing import Pack

NAME = "millrace_tree"
BLOCK_NODES = {"cpu": 128, "cuda": 1024}


class Block(NamedTuple):
    keys: slice | Tensor
    mask_QK: Tensor


class Tree:
    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.block_nodes = BLOCK_NODES[device.type]
        self._parents = pack.parents
        ends = list(range(1, len(pack.tokens) + 1))  # a node's descendants stand just before its end
        for node, parent in reversed(list(enumerate(pack.parents))):
            if parent >= 0:
                ends[parent] = max(ends[parent], ends[node])
        self._ends_N, self.positions_N = torch.tensor([ends, pack.positions], device=device)
        self._blocks: dict[int | None, list[Block]] = {}

    def blocks(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            starts = range(0, len(self._parents), self.block_nodes)
            self._blocks[window] = [self._block(start, window) for start in starts]
        return self._blocks[window]

    def _block(self, start: int, window: int | None) -> Block:
        # In depth-first order, a block needs only itself and the ancestors of its first node.
        stop = min(start + self.block_nodes, len(self._parents))
        ancestors, node = [], start
        while (node := self._parents[node]) >= 0:
            ancestors.append(node)
        keys_K = torch.tensor([*reversed(ancestors), *range(start, stop)], device=self._ends_N.device)
        queries_Q1 = keys_K[len(ancestors) :, None]
        mask_QK = (keys_K <= queries_Q1) & (queries_Q1 < self._ends_N[keys_K])
        if window:
            mask_QK &= self.positions_N[queries_Q1] - self.positions_N[keys_K] < window
        return Block(slice(0, stop) if len(keys_K) == stop else keys_K, mask_QK)


def _attend(
    module: Any,
    query_1HND: Tensor,
    key_1HND: Tensor,
    value_1HND: Tensor,
    _mask: None,
    *,
    tree: Tree,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    repeats = query_1HND.shape[1] // key_1HND.shape[1]
    key_1HND, value_1HND = key_1HND.repeat_interleave(repeats, 1), value_1HND.repeat_interleave(repeats, 1)
    outputs = []
    for query, block in zip(query_1HND.split(tree.block_nodes, 2), tree.blocks(sliding_window), strict=True):
        key, value = key_1HND[:, :, block.keys], value_1HND[:, :, block.keys]
        if softcap:
            scores = (torch.tanh(query @ key.mT * (scaling / softcap)) * softcap).masked_fill(
                ~block.mask_QK, -torch.inf
            )
            outputs.append(scores.softmax(-1, dtype=torch.float32).to(value) @ value)
        else:
            outputs.append(scaled_dot_product_attention(query, key, value, block.mask_QK, scale=scaling))
    return torch.cat(outputs, 2).transpose(1, 2), None


AttentionInterface.register(NAME, _attend)
