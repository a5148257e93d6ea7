"""A model, its adapter and its optimizer: examples in, one update out. No I/O beyond loading the base."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import structlog
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer
from transformers.utils.logging import disable_progress_bar

from millrace_learner import plan
from millrace_learner.advantages import Example
from millrace_learner.backends import start_backend
from millrace_learner.checkpoints import Snapshot
from millrace_learner.loss import kl_penalty, policy_gradient
from millrace_learner.packing import Pack, pack
from millrace_learner.scorer import Scorer
from millrace_schemas.errors import MillraceError
from millrace_schemas.job import Choice, Phase
from millrace_schemas.job_spec import TrainSpec
from millrace_services.hardware import CoreShare, choose_dtype
from millrace_services.model_files import cached_first

log = structlog.get_logger()
CORES = torch.get_num_threads()


class Trainer:
    """Build and use it from one thread."""

    def __init__(self, base_model: str, train: TrainSpec, start: Snapshot | None, cores_folder: Path) -> None:
        disable_progress_bar()
        self._train = train
        on_gpu = torch.cuda.is_available()
        dtype = choose_dtype(train.dtype, torch.cuda.is_bf16_supported(False) if on_gpu else None)
        base = cached_first(AutoModelForCausalLM.from_pretrained, base_model, dtype=dtype.value)
        rank = json.loads(start.config)["r"] if start else train.lora_rank
        torch.manual_seed(train.seed)
        config = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        # eval() turns dropout off, which the sampler does not have either.
        self._model = peft.get_peft_model(base.to("cuda" if on_gpu else "cpu"), config).eval()
        self.parameters = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        rate = plan.choose_learning_rate(train, base.config.get_text_config().hidden_size)
        warmup_rate = plan.choose_warmup_rate(train, base.config.get_text_config().hidden_size)
        self._rate, self._warmup_rate, self._imitating = float(rate.value), float(warmup_rate.value), False
        self._optimizer = torch.optim.AdamW(self.parameters.values(), self._rate, weight_decay=0, fused=True)
        if start:
            self._restore(start)
        self.scorer = Scorer(self._model, train.temperature)
        self._backend, backend = start_backend(self.scorer, self._optimizer)
        batch, pack_tokens = plan.choose_groups_per_step(train, on_gpu), plan.choose_pack_tokens(base)
        self.groups_per_step, self.pack_tokens = int(batch.value), int(pack_tokens.value)
        self.plan = [backend, dtype, rate, batch, pack_tokens, plan.choose_zero_stage(train)]
        self.warmup_plan = [warmup_rate]
        if rank != train.lora_rank:
            self.plan.append(Choice("lora_rank", rank, "that of the version that the job starts from"))
        self._cores = CoreShare(cores_folder, CORES, torch.set_num_threads)
        self._layers = [each for each in base.modules() if isinstance(each, GradientCheckpointingLayer)]
        if self._layers and base.supports_gradient_checkpointing:
            # transformers renamed this during 5.x.
            getattr(base, "activation_checkpointing_enable", base.gradient_checkpointing_enable)()
            base.disable_input_require_grads()
        for layer in [] if on_gpu else self._layers:
            layer.register_forward_hook(partial(_share_cores, self._cores))

    def update(self, examples: list[Example], phase: Phase = "rl") -> dict[str, float] | None:
        """One step. None where the gradient was not finite, which leaves the weights as they were."""
        self._imitating = phase in ("warmup", "supervised")
        self.scorer.temperature = 1.0 if self._imitating else self._train.temperature
        for group in self._optimizer.param_groups:
            group["lr"] = self._warmup_rate if phase == "warmup" else self._rate
        with self._cores.busy():
            metrics = self.accumulate(examples)
            gradients = [each.grad for each in self.parameters.values() if each.grad is not None]
            metrics["gradient_norm"] = torch.nn.utils.get_total_norm(gradients).item()
            if not math.isfinite(metrics["gradient_norm"]):
                self._optimizer.zero_grad()
                return None
            self._backend.step()
        return metrics

    def reset_optimizer(self) -> None:
        """The moments of one objective would set the step size of the next."""
        for moments in self._optimizer.state.values():
            for tensor in moments.values():
                tensor.zero_()

    def accumulate(self, examples: list[Example]) -> dict[str, float]:
        """Leaves the batch's gradient on the parameters, in smaller packs if memory runs out."""
        while True:
            self._optimizer.zero_grad()
            try:
                return self._accumulate(examples)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                if self.pack_tokens == 1:
                    raise MillraceError(
                        "one sequence does not fit in memory; lower max_tokens, shorten the prompts, "
                        "or use a smaller base model"
                    ) from error
            self.pack_tokens //= 2
            log.warning("out of memory; trying smaller packs", pack_tokens=self.pack_tokens)

    def snapshot(self) -> Snapshot:
        config = self._model.peft_config["default"].to_dict() | {"inference_mode": True}
        moments = {
            f"{name}/{part}": tensor
            for name, parameter in self.parameters.items()
            for part, tensor in self._optimizer.state.get(parameter, {}).items()
        }
        weights = peft.get_peft_model_state_dict(self._model, save_embedding_layers=False)
        return Snapshot(
            config=json.dumps(config, default=sorted, indent=2).encode(),
            weights=safetensors.torch.save(weights, {"format": "pt"}),
            optimizer=safetensors.torch.save(moments),
        )

    def close(self) -> None:
        self._backend.destroy()

    def _restore(self, start: Snapshot) -> None:
        weights = safetensors.torch.load(start.weights)
        if peft.set_peft_model_state_dict(self._model, weights).unexpected_keys:
            raise MillraceError("the stored adapter does not fit this base model")
        for key, tensor in safetensors.torch.load(start.optimizer).items() if start.optimizer else ():
            name, _, part = key.rpartition("/")
            parameter = self.parameters[name]
            self._optimizer.state[parameter][part] = tensor.to(parameter.device, copy=True)

    def _accumulate(self, examples: list[Example]) -> dict[str, float]:
        sampled = sum(len(example.logprobs) for example in examples)
        packs = pack(examples, self.pack_tokens if self.scorer.shares_prefixes else 0)
        losses, ratios = zip(*(self._backward(each, sampled) for each in packs), strict=True)
        ratio_T = torch.cat(ratios)
        return {
            "loss": sum(losses),
            "ratio": ratio_T.mean().item(),
            "ratio_error": (ratio_T - 1).abs().max().item(),
            "trained_tokens": sampled,
            "computed_tokens": sum(len(each.tokens) for each in packs),
        }

    def _backward(self, pack: Pack, batch_tokens: int) -> tuple[float, Tensor]:
        reference_T = None
        if self._train.kl:
            with torch.no_grad(), self._model.disable_adapter():
                reference_T = self.scorer(pack)
        for layer in self._layers:
            # A layer in training mode recomputes its activations, which only an oversized pack needs.
            layer.training = len(pack.tokens) > self.pack_tokens
        logprobs_T = self._backend(pack)
        sampler_T, advantages_T = logprobs_T.new_tensor([pack.sampler_logprobs, pack.advantages])
        # A demonstration has no sampler: with a ratio and an advantage of 1, the loss is cross-entropy.
        ratio_T = torch.ones_like(sampler_T) if self._imitating else (logprobs_T.detach() - sampler_T).exp()
        loss_T = policy_gradient(logprobs_T, ratio_T, advantages_T)
        if reference_T is not None:
            loss_T = loss_T + self._train.kl * kl_penalty(logprobs_T, reference_T)
        loss = loss_T.sum() / batch_tokens
        self._backend.backward(loss)
        return loss.item(), ratio_T


def _share_cores(cores: CoreShare, _layer: object, _inputs: object, output: Any) -> None:
    cores.rebalance()
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(cores.rebalance)


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
