"""What runs the backward pass and the update: DeepSpeed, or plain torch where that cannot start."""

import contextlib
import math
import os
import sys
from typing import Any

import structlog
import torch
from torch import Tensor, nn

from millrace_learner.advantages import Example
from millrace_learner.packing import pack
from millrace_schemas.errors import MillraceError, describe
from millrace_schemas.job import Choice

log = structlog.get_logger()
MAX_GRADIENT_NORM = 1.0
MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET_NUMBERS = 2**23  # DeepSpeed's own default takes 2 GB


class TorchBackend:
    """Whatever the back end, `weight` and `moment` are whole, live, and in the parameter's own shape."""

    def __init__(self, scorer: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.score: Any = scorer
        self._optimizer = optimizer
        self._parameters = [each for each in scorer.parameters() if each.requires_grad]

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> float | None:
        """Gives the gradient's norm. Where that is not finite, None, and the weights stay as they were."""
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item()
        if math.isfinite(norm):
            self._apply()
        self.drop_gradients()
        return norm if math.isfinite(norm) else None

    def drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def weight(self, parameter: Tensor) -> Tensor:
        return parameter.detach()

    def moment(self, parameter: Tensor, name: str) -> Tensor:
        state: dict[str, Tensor] = self._optimizer.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state.update({each: torch.zeros_like(parameter) for each in MOMENTS})
        return state[name]

    def close(self) -> None:
        self._optimizer.state.clear()

    def _apply(self) -> None:
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        self._optimizer.step()


class DeepSpeedBackend(TorchBackend):
    """Stage 0, which leaves gradients and moments with their parameters."""

    def __init__(self, scorer: nn.Module, optimizer: torch.optim.Optimizer, stage: int) -> None:
        import deepspeed

        super().__init__(scorer, optimizer)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": MAX_GRADIENT_NORM,
            "zero_optimization": {
                "stage": stage,
                "overlap_comm": False,
                "reduce_bucket_size": BUCKET_NUMBERS,
                # Packs differ in how often they call the output head, so no order of layers can be learned.
                "stage3_prefetch_bucket_size": 0,
            },
        }
        self._engine, *_ = deepspeed.initialize(model=scorer, optimizer=optimizer, config=config)
        self.score, self._stage = self._engine, stage

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def close(self) -> None:
        self._engine.destroy()
        super().close()

    def _apply(self) -> None:
        self._engine.step()


class ZeroBackend(DeepSpeedBackend):
    """Stages 1 to 3, which keep the state in flat shards. The one rank's shard is all of it."""

    def __init__(self, scorer: nn.Module, optimizer: torch.optim.Optimizer, stage: int) -> None:
        super().__init__(scorer, optimizer, stage)
        # ZeRO has no moments to restore into until it has made a step. This one moves nothing.
        self._step_with_gradient(0)

    def backward(self, loss: Tensor) -> None:
        try:
            super().backward(loss)
        except (RuntimeError, MemoryError):
            self._engine.allreduce_gradients()  # or the next pass would find this one's in the bucket
            raise

    def step(self) -> float | None:
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def drop_gradients(self) -> None:
        """ZeRO has no call for this, but it drops a gradient that is not finite."""
        self._step_with_gradient(math.nan)

    def weight(self, parameter: Any) -> Tensor:
        from deepspeed.utils import safe_get_local_fp32_param

        if self._stage < 3:
            return super().weight(parameter)
        whole: Tensor = safe_get_local_fp32_param(parameter).detach().view(parameter.ds_shape)
        return whole

    def moment(self, parameter: Any, name: str) -> Tensor:
        from deepspeed.utils import safe_get_local_optimizer_state

        whole: Tensor
        if self._stage < 3:  # here DeepSpeed's public call would copy it
            whole = parameter._hp_mapping.get_hp_fragment(name).view(parameter.shape)
        else:
            whole = safe_get_local_optimizer_state(parameter, name).view(parameter.ds_shape)
        return whole

    def _step_with_gradient(self, scale: float) -> None:
        [smallest] = pack([Example([0, 0], [0.0], 0.0)], 0)
        self.backward(scale * self.score(smallest, 1.0).sum())
        self.step()


def start_backend(
    scorer: nn.Module, optimizer: torch.optim.Optimizer, zero_stage: Choice
) -> tuple[TorchBackend, list[Choice]]:
    stage = int(zero_stage.value)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            version = _start_deepspeed()
            if not stage:
                return DeepSpeedBackend(scorer, optimizer, 0), [version, zero_stage]
        except Exception as error:
            log.warning("DeepSpeed did not start", exc_info=True)
            reason = f"DeepSpeed did not start ({describe(error)}); the update is the same"
            choices = [Choice("backend", "torch", reason), Choice("zero_stage", 0, "ZeRO needs DeepSpeed")]
            return TorchBackend(scorer, optimizer), choices
        try:
            return ZeroBackend(scorer, optimizer, stage), [version, zero_stage]
        except Exception as error:  # it may have taken the model apart, so there is no falling back
            raise MillraceError(
                f"ZeRO stage {stage} did not start ({describe(error)}); set zero_stage = 0"
            ) from error


def _start_deepspeed() -> Choice:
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
    return Choice("backend", "deepspeed", f"version {deepspeed.__version__}")
