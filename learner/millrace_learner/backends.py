"""What runs the backward pass and the update: DeepSpeed, or plain torch where that cannot start."""

import contextlib
import os
import sys
from typing import Any

import structlog
import torch
from torch import Tensor, nn

from millrace_schemas.errors import describe
from millrace_schemas.job import Choice

log = structlog.get_logger()
MAX_GRADIENT_NORM = 1.0


class TorchBackend(nn.Module):
    """The part of a DeepSpeed engine's interface that the trainer uses."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.module, self._optimizer = module, optimizer

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.module.parameters(), MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def destroy(self) -> None:
        self._optimizer.state.clear()


def start_backend(module: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, Choice]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            engine, version = _deepspeed_engine(module, optimizer)
    except Exception as error:
        log.warning("DeepSpeed did not start", exc_info=True)
        reason = f"DeepSpeed did not start ({describe(error)}); the update is the same"
        return TorchBackend(module, optimizer), Choice("backend", "torch", reason)
    return engine, Choice("backend", "deepspeed", f"version {version}")


def _deepspeed_engine(module: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, str]:
    on_gpu = torch.cuda.is_available()
    defaults = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (defaults | {"DS_ACCELERATOR": "cuda" if on_gpu else "cpu"}).items():
        os.environ.setdefault(name, value)
    import deepspeed

    if not torch.distributed.is_initialized():
        # One rank needs no port, and no shared-memory op: building that takes a compiler, and a kill
        # during the build leaves a lock that hangs every later start.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": MAX_GRADIENT_NORM,
        "zero_optimization": {"stage": 0},
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    return engine, deepspeed.__version__
