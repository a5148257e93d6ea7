"""Linear layers laid out for oneDNN, which multiplies a few rows faster than torch's default does."""

import os
from functools import partial

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 64
KERNELS_KEPT = 128  # oneDNN builds one for each shape and count of rows


def prepack_linear_layers(model: nn.Module) -> None:
    """For a float32 model on an x86 CPU. Anywhere else, or without torch's operators, it changes nothing."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KERNELS_KEPT))
    operators = torch.ops.mkldnn
    usable = torch.backends.cpu.get_cpu_capability().startswith("AVX") and all(
        hasattr(operators, name) for name in ("_reorder_linear_weight", "_linear_pointwise")
    )
    for layer in model.modules() if usable else ():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.weight = prepack(layer.weight)
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]


def prepack(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), False)


def _linear(layer: nn.Linear, rows: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, layer.weight, layer.bias, "none", [], "")
    return output
