"""What is trained, and how it is loaded and saved: an adapter, or all parameters."""

import json
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import peft
import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoConfig

from millrace_learner.autoconfig.memory import Machine, count_parameters, shape_from
from millrace_learner.checkpoint.checkpoints import CheckpointFiles, Start
from millrace_learner.checkpoint.tensor_file import Deferred, tensor_file
from millrace_learner.data.random_adapter import RandomAdapter, layer_kind
from millrace_learner.model.adapter_layers import AdapterLayers
from millrace_learner.model.scorer import TokenScorer
from millrace_learner.model.shared_base import BaseKey, SharedBase, is_loaded
from millrace_learner.training.full_weights import model_files
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError
from millrace_schemas.names import split_revision
from millrace_schemas.records.job_progress import Choice
from millrace_services.architectures.adapter_targets import (
    PREFIX,
    current_names,
    expert_targets,
    linear_targets,
)
from millrace_services.architectures.loading import load_model
from millrace_services.architectures.narrow_weights import holds_narrow, multiply_in_float32, stored_dtype
from millrace_services.architectures.quantized_weights import quantize
from millrace_services.chat.model_files import cached_first
from millrace_services.placement.learner_memory import Budget
from millrace_services.storage import layout
from millrace_services.storage.blobs import Content

T = TypeVar("T")


def load_merged(base_model: str, version: CheckpointFiles) -> Any:
    """A version as one plain model. In float32: bfloat16 would round away much of a small update."""
    model = _load(base_model, version, "float32")
    return _with_stored_adapter(model, version.adapter).merge_and_unload() if version.adapter else model


def _load(base_model: str, version: CheckpointFiles, dtype: str) -> Any:
    return load_model(str(version.weights or base_model), dtype=dtype)


def is_narrow(base_model: str, train: TrainSpec, start: Start, dtype: str, device: str) -> bool:
    """Whether frozen weights stay in their checkpoint's bfloat16, since float32 would crowd the machine."""
    if train.method != "lora" or train.quantize != "none":
        return False
    return holds_narrow(_config(base_model, start), torch.device(device), getattr(torch, dtype))


def _config(base_model: str, start: Start) -> Any:
    return cached_first(AutoConfig.from_pretrained, str(start.current.weights or base_model))


def _load_frozen(
    base_model: str, train: TrainSpec, start: Start, dtype: str, device: str, narrow: bool
) -> Any:
    if train.quantize == "none":
        return _load(base_model, start.current, "bfloat16" if narrow else dtype).to(device)
    # In the checkpoint's own dtype, the unrounded weights stay mapped from its files.
    mapped = stored_dtype(_config(base_model, start)) == torch.bfloat16
    model = _load(base_model, start.current, "bfloat16" if mapped else dtype)
    quantize(model, device, getattr(torch, dtype))
    return model.to(device, torch.float32 if dtype == "float32" else None)


def budget_for(base_model: str, train: TrainSpec, start: Start, machine: Machine, ranks: int) -> Budget:
    dtype, config = str(machine.dtype.value), cached_first(AutoConfig.from_pretrained, base_model)
    counts = count_parameters(config, lora_rank(train, start) if train.method == "lora" else None)
    loaded = ranks == 1 and is_loaded(base_key(base_model, start, dtype, train.quantize))
    narrow = is_narrow(base_model, train, start, dtype, "cuda" if machine.on_gpu else "cpu")
    return Budget(
        train, machine, ranks, *counts, loaded, narrow, min(counts[0], shape_from(config).in_layers)
    )


def _with_new_adapter(model: Any, rank: int, alpha: float, linear: list[str], experts: list[str]) -> Any:
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=linear,
        target_parameters=experts or None,
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config).eval()  # the sampler has no dropout either


def _with_stored_adapter(model: Any, adapter: Path) -> Any:
    """On the layers that it was trained on, which may not be those that a new adapter would get."""
    config, stored = json.loads((adapter / layout.ADAPTER_CONFIG).read_text()), _read_adapter(model, adapter)
    linear = [
        name
        for name, each in model.named_modules()
        if f"{PREFIX}{name}.lora_A.weight" in stored and hasattr(each, "weight")
    ]
    experts = list(expert_targets(model)) if config.get("target_parameters") else []
    if linear or experts:
        adapted = _with_new_adapter(model, config["r"], config["lora_alpha"], linear, experts)
        if not peft.set_peft_model_state_dict(adapted, stored).unexpected_keys:
            return adapted
    raise MillraceError("the stored adapter does not fit this base model")


def _read_adapter(model: Any, adapter: Path, device: str = "cpu") -> dict[str, Tensor]:
    stored = safetensors.torch.load_file(adapter / layout.ADAPTER_WEIGHTS, device)
    return {new: stored[old].clone() for old, new in current_names(model, list(stored)).items()}


def lora_rank(train: TrainSpec, start: Start) -> int:
    adapter = start.current.adapter
    return json.loads((adapter / layout.ADAPTER_CONFIG).read_text())["r"] if adapter else train.lora_rank


def base_key(base_model: str, start: Start, dtype: str, quantize: str = "none") -> BaseKey:
    version = start.current
    weights = version.weights_key or (str(version.weights) if version.weights else None)
    return BaseKey(base_model, weights, dtype if quantize == "none" else f"{quantize} as {dtype}")


class Lora:
    """A float32 adapter on frozen weights. The reference for `kl` is those, with the adapter it began as."""

    def __init__(
        self, base_model: str, train: TrainSpec, start: Start, dtype: str, device: str, sharded: bool
    ) -> None:
        adapter, rank = start.current.adapter, lora_rank(train, start)
        if sharded:  # ZeRO 3 takes the weights apart, and moves each piece to the device itself
            self.base = _load(base_model, start.current, dtype)
        else:
            narrow = is_narrow(base_model, train, start, dtype, device)
            load = partial(_load_frozen, base_model, train, start, dtype, device, narrow)
            self._shared = SharedBase(base_key(base_model, start, dtype, train.quantize), load)
            self.base = self._shared.model
            if narrow:
                multiply_in_float32(self.base)
        torch.manual_seed(train.seed)
        if adapter:
            self.model = _with_stored_adapter(self.base, adapter)
        else:
            targets = list(linear_targets(self.base)), list(expert_targets(self.base))
            self.model = _with_new_adapter(self.base, rank, 2 * rank, *targets)
        first = _read_adapter(self.base, start.first.adapter, device) if start.first.adapter else {}
        self._layers = AdapterLayers(self.base, first)
        self.scorer = TokenScorer(self.base, frozen=not sharded)
        self._shapes = {
            name: each.shape for name, each in self.model.named_parameters() if each.requires_grad
        }
        self._device, self._gain = device, self.model.peft_config["default"].lora_alpha / rank**0.5
        # On trained weights it names no base, so that peft cannot quietly put it on the wrong one.
        name, revision = split_revision(base_model)
        self._base_name = None if start.current.weights else name
        self._revision = None if start.current.weights else revision
        kept_rank = Choice("lora_rank", rank, "that of the version that the job starts from")
        self.plan = [] if rank == train.lora_rank else [kept_rank]
        if train.quantize != "none":
            why = "as set; replicas sample from the unrounded weights, and no group is stale"
            self.plan.append(Choice("quantize", train.quantize, why))

    @torch.no_grad()
    def with_reference(self, use: Callable[[TokenScorer], T]) -> T:
        with self._layers.at_start():
            return use(self.scorer)

    def random_tensors(self, adapter: RandomAdapter) -> dict[str, Deferred]:
        def draw(name: str, shape: torch.Size) -> Tensor:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            deviation = shape[1] ** -0.5 if ".lora_A." in name else adapter.strength / self._gain
            return torch.randn(shape, generator=generator, device=self._device).mul_(deviation)

        return {
            name: Deferred(shape, torch.float32, partial(draw, name, shape))
            for name, shape in self._shapes.items()
            if adapter.strength and layer_kind(name) not in adapter.without
        }

    def with_random(self, adapter: RandomAdapter) -> AbstractContextManager[None]:
        return self._layers.replaced(
            {name: each.read() for name, each in self.random_tensors(adapter).items()}
        )

    def files(self, trained: dict[str, Deferred]) -> dict[str, Content]:
        config = self.model.peft_config["default"].to_dict()
        config |= {
            "inference_mode": True,
            "base_model_name_or_path": self._base_name,
            "revision": self._revision,
        }
        # peft shortens many names to their ends, and on loading takes a shared expert's for all experts'.
        config["target_modules"] = self._layers.linear_names
        weights = {name.replace(".default.", "."): each for name, each in trained.items()}  # peft's keys
        return {
            layout.ADAPTER_CONFIG: json.dumps(config, default=sorted, indent=2).encode(),
            layout.ADAPTER_WEIGHTS: tensor_file(weights),
        }


class Full:
    """All of the text half, always held in float32. The reference for `kl` is the job's first version."""

    def __init__(
        self, base_model: str, train: TrainSpec, start: Start, dtype: str, device: str, sharded: bool
    ) -> None:
        self._dtype, autocast = dtype, dtype == "bfloat16"
        self.model = self.base = load_merged(base_model, start.current).eval().requires_grad_(False)
        for part in (self.model.get_decoder(), self.model.get_output_embeddings()):
            part.requires_grad_()
        # Taken now, since ZeRO 3 empties the parameters.
        stored = self.model.state_dict()
        self._untrained = {
            name: Deferred(each.shape, each.dtype, stored[name].detach)
            for name, each in [*self.model.named_parameters(), *self.model.named_buffers()]
            if name in stored and not each.requires_grad
        }
        if not sharded:
            self.model.to(device)
        self.scorer = TokenScorer(self.model, autocast)
        if train.needs_reference:
            self._reference = TokenScorer(load_merged(base_model, start.first).to(device).eval(), autocast)
        self.plan: list[Choice] = []

    @torch.no_grad()
    def with_reference(self, use: Callable[[TokenScorer], T]) -> T:
        return use(self._reference)

    def files(self, trained: dict[str, Deferred]) -> dict[str, Content]:
        """A tied output head is no parameter of its own, so it is left out, as transformers expects."""
        return model_files(self.model, trained | self._untrained, self._dtype)


METHODS: dict[str, type[Lora | Full]] = {"lora": Lora, "full": Full}
