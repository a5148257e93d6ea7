"""A model and its optimizer: examples in, one update out. No I/O beyond loading them."""

import contextlib
import math
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import msgpack
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from millrace_learner.algorithms.algorithm import algorithm_of
from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.algorithms.losses import Targets, kl_penalty
from millrace_learner.autoconfig import plan
from millrace_learner.autoconfig.memory import Machine, return_memory, shape_from
from millrace_learner.autoconfig.no_room import NoRoom
from millrace_learner.checkpoint.checkpoints import Start, TrainerSnapshot
from millrace_learner.checkpoint.tensor_file import Deferred, tensor_file
from millrace_learner.data.packing import Pack, smallest_pack
from millrace_learner.data.random_adapter import RandomAdapter, layer_kind
from millrace_learner.distributed.ranks import ALONE, Ranks
from millrace_learner.model.shared_prefix import SharedPrefix, StemOf
from millrace_learner.model.tree_attention import Stem
from millrace_learner.training.backends import MOMENTS, start_backend
from millrace_learner.training.full_weights import restore_precision
from millrace_learner.training.methods import METHODS, Lora, budget_for
from millrace_learner.training.passes import PackPass, Passes, Tally
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError
from millrace_schemas.records.job_progress import Choice, Phase
from millrace_services.architectures.adapter_targets import current_names
from millrace_services.architectures.quantized_weights import unrounded
from millrace_services.chat.model_files import cached_first
from millrace_services.placement.activations import Activations
from millrace_services.placement.learner_memory import Budget, MemoryLayout, choose_layout, is_roomy
from millrace_services.process.core_share import CoreShare
from millrace_services.storage.blobs import Content

CORES = torch.get_num_threads()


class Begun(NamedTuple):
    """The batch whose gradient waits for its step."""

    batch: bytes
    metrics: dict[str, float]


class Trainer:
    """Build and use it from one thread, and on every rank alike.

    A `guest` joins other jobs in this process, and raises `NoRoom` where it would crowd them.
    """

    def __init__(
        self,
        base_model: str,
        train: TrainSpec,
        start: Start | None,
        cores_folder: Path,
        ranks: Ranks = ALONE,
        guest: bool = False,
    ) -> None:
        disable_progress_bar()
        self._train, self._ranks, start = train, ranks, start or Start()
        machine = Machine.measure(train, ranks)
        dtype, device = str(machine.dtype.value), "cuda" if machine.on_gpu else "cpu"
        with ranks.together():
            config = cached_first(AutoConfig.from_pretrained, base_model)
            budget = budget_for(base_model, train, start, machine, ranks.place.size)
            layout = _guest_layout(budget) if guest else choose_layout(budget)
            self._method = METHODS[train.method](
                base_model, train, start, dtype, device, layout.zero_stage == 3
            )
        self.scorer, text = self._method.scorer, config.get_text_config()
        if ranks.many:
            _require_one_pass(self.scorer.choice, ranks)
        named = self._method.model.named_parameters()
        self.parameters = {name: each for name, each in named if each.requires_grad}
        self._shapes = {name: each.shape for name, each in self.parameters.items()}  # ZeRO 3 empties them
        self.vocabulary: int = text.vocab_size
        rate = plan.choose_learning_rate(train, text.hidden_size)
        warmup_rate = plan.choose_warmup_rate(train, text.hidden_size)
        self._rate, self._warmup_rate, self._imitating = float(rate.value), float(warmup_rate.value), False
        self._begun: Begun | None = None
        self._publishes_rounded = train.method == "full" and dtype == "bfloat16"
        backend = self._start_optimizer(layout, budget, start)
        recomputing = plan.choose_recomputing(layout, budget)
        fused = self.scorer.choice.value == "fused"
        pack_tokens = plan.choose_pack_tokens(text, layout, budget, recomputing.value == "on", fused)
        batch = plan.choose_groups_per_step(train, machine.on_gpu)
        self.groups_per_step = int(batch.value)
        activations = Activations(shape_from(text), budget, layout, fused, recomputing.value == "on")
        self._passes = Passes(self.scorer, self._backend, ranks, activations, int(pack_tokens.value))
        self.plan = [*backend, machine.dtype, rate, batch, recomputing, pack_tokens]
        self.plan += [*self.scorer.plan, *self._method.plan]
        self.warmup_plan = [warmup_rate]
        self._cores = CoreShare(cores_folder, CORES, torch.set_num_threads)
        for layer in [] if machine.on_gpu else self.scorer.layers:
            layer.register_forward_hook(partial(_share_cores, self._cores))

    @property
    def pack_tokens(self) -> int:
        return self._passes.pack_tokens

    @pack_tokens.setter
    def pack_tokens(self, tokens: int) -> None:
        self._passes.pack_tokens = tokens

    @property
    def largest_pack(self) -> int:
        return self._passes.largest_pack

    def begin(self, examples: list[TrainingExample], phase: Phase) -> None:
        """The passes of `update`, ahead of it. No weight changes, so a snapshot can be read meanwhile."""
        with self._cores.busy():
            self._have_gradient(examples, phase)

    def update(self, examples: list[TrainingExample], phase: Phase = "rl") -> dict[str, float] | None:
        """One step. None where the gradient was not finite, which leaves the weights as they were."""
        for group in self._optimizer.param_groups:
            group["lr"] = self._warmup_rate if phase == "warmup" else self._rate
        with self._cores.busy():
            metrics, self._begun = self._have_gradient(examples, phase), None
            norm = self._backend.step()
        return None if norm is None else metrics | {"gradient_norm": norm}

    def reset_optimizer(self) -> None:
        """The moments of one objective would set the step size of the next."""
        self._zero_state()

    def drop_momentum(self) -> None:
        """Where imitation and RL take turns, one's gradient would else be applied at the other's rate."""
        for group in self._optimizer.param_groups:
            group["betas"] = (0.0, group["betas"][1])

    def accumulate(self, examples: list[TrainingExample]) -> dict[str, float]:
        """Adds up the batch's gradient."""
        sampled = sum(len(example.logprobs) for example in examples)
        algorithm, own_metrics = algorithm_of(self._train, self._imitating), dict[str, float]()
        if algorithm.compare:
            slopes, own_metrics = algorithm.compare(examples, self._gains, self._train)
            examples = [each._replace(advantage=slopes[each.trajectory]) for each in examples]
        by_trajectory = algorithm.ratio == "trajectory"
        has_ratio = not self._imitating and not all(math.isnan(each.logprobs[0]) for each in examples)
        ratios = self._trajectory_ratios(examples) if by_trajectory and has_ratio else None
        reference = self._reference_stem if self._train.kl else None
        with torch.enable_grad():
            tallies = self._passes.make(examples, partial(self._add_gradient, sampled, ratios), reference)
        return {
            "loss": sum(each.loss for each in tallies),
            "ratio": 1 + sum(each.ratio_excess for each in tallies) / sampled,
            "ratio_error": max(each.ratio_error for each in tallies),
            "trained_tokens": sampled,
            "computed_tokens": sum(each.computed_tokens for each in tallies),
        } | own_metrics

    @property
    def adapted_kinds(self) -> list[str]:
        return sorted(set(map(layer_kind, self.parameters)))

    @torch.no_grad()
    @unrounded()  # as the replicas have them
    def logprobs(self, packs: list[Pack], adapter: RandomAdapter | None = None) -> list[float]:
        """Of the targets of packs that hold one sequence each. `adapter` stands in for the trained one."""
        with self._cores.busy(), self._lora.with_random(adapter) if adapter else contextlib.nullcontext():
            return [each for pack in packs for each in self.scorer(pack, 1.0).tolist()]

    def random_adapter_files(self, adapter: RandomAdapter) -> dict[str, Content]:
        """Written as a version's are. Any thread may call it and read them, on one rank alone."""
        return self._lora.files(self._lora.random_tensors(adapter))

    @property
    def _lora(self) -> Lora:
        assert isinstance(self._method, Lora)
        return self._method

    def snapshot(self) -> TrainerSnapshot:
        """The same files whatever the back end, so a job can resume at any ZeRO stage, on any ranks."""
        backend, trained = self._backend, {}
        optimizer: dict[str, Tensor | Deferred] = {}
        for name, each in self.parameters.items():
            deferred = partial(Deferred, self._shapes[name], torch.float32)
            trained[name] = deferred(partial(backend.weight, each))
            optimizer |= {
                f"{name}/{moment}": deferred(partial(backend.moment, each, moment)) for moment in MOMENTS
            }
            if self._publishes_rounded:
                optimizer[f"{name}/master"] = trained[name]
        optimizer["step"] = torch.stack(self._step_counts()).max()
        return TrainerSnapshot(self._method.files(trained), tensor_file(optimizer))

    def close(self) -> None:
        """Frees its memory now, whoever still refers to it: the next job's estimate counts on that."""
        self._backend.close()
        del self._passes, self._backend, self._optimizer, self._method, self.scorer, self.parameters
        return_memory()

    def _have_gradient(self, examples: list[TrainingExample], phase: Phase) -> dict[str, float]:
        batch = msgpack.encode((examples, phase))  # as bytes, even a NaN compares alike on every rank
        if self._begun and self._begun.batch != batch:
            self._begun = None
            self._backend.drop_gradients()
        if not self._begun:
            self._imitating = phase in ("warmup", "supervised")
            self._begun = Begun(batch, self.accumulate(examples))
        return self._begun.metrics

    def _start_optimizer(self, layout: MemoryLayout, budget: Budget, start: Start) -> list[Choice]:
        with self._ranks.together():  # before ZeRO takes its copies
            if start.optimizer:
                self._restore_masters(start.optimizer)
        self._optimizer = torch.optim.AdamW(self.parameters.values(), self._rate, weight_decay=0, fused=True)
        self._backend, backend = start_backend(self.scorer, self._optimizer, layout, self._ranks.place)
        self._backend.make_moments()
        self._zero_state()
        with self._ranks.together():  # the ranks of a node read the same files
            if start.optimizer:
                self._restore_optimizer(start.optimizer)
        if start.scratch:
            start.scratch.cleanup()
        if backend.value == "torch":
            return [backend, Choice("zero_stage", 0, "ZeRO needs DeepSpeed")]
        return [backend, *plan.explain_layout(layout, budget)]

    def _zero_state(self) -> None:
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def _step_counts(self) -> list[Tensor]:
        return [state["step"] for state in self._optimizer.state.values()]

    def _restore_masters(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            stored = set(file.keys())
            for name, parameter in self.parameters.items():
                if f"{name}/master" in stored:
                    restore_precision(parameter, file.get_tensor(f"{name}/master"))

    def _restore_optimizer(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            stored = {new: old for old, new in current_names(self._method.base, file.keys()).items()}
            for name, parameter in self.parameters.items():
                for moment in MOMENTS:
                    self._backend.set_moment(parameter, moment, file.get_tensor(stored[f"{name}/{moment}"]))
            for count in self._step_counts():
                count.copy_(file.get_tensor("step"))

    def _trajectory_ratios(self, examples: list[TrainingExample]) -> dict[int, float]:
        lengths, sums = Counter[int](), self._summed(examples, self._add_log_ratios)
        for example in examples:
            lengths[example.trajectory] += len(example.logprobs)
        return {number: math.exp(sums[number] / length) for number, length in lengths.items()}

    def _gains(self, examples: list[TrainingExample]) -> dict[int, float]:
        reference = self._reference_stem if self._train.needs_reference else None
        return self._summed(examples, self._add_gains, reference)

    @torch.no_grad()
    def _summed(
        self, examples: list[TrainingExample], run: PackPass, reference: StemOf | None = None
    ) -> dict[int, float]:
        """A forward pass of its own, since a trajectory's turns may lie in several packs, on any ranks."""
        sums = defaultdict[int, float](float)
        for tally in self._passes.make(examples, run, reference):
            for number, log_ratio in tally.log_ratios.items():
                sums[number] += log_ratio
        return sums

    def _reference_stem(self, tokens: list[int]) -> Stem:
        return self._method.with_reference(lambda scorer: scorer.stem(tokens))

    def _add_log_ratios(self, own: Pack | None, chunks: int, stem: SharedPrefix, tally: Tally) -> None:
        logprobs_T = self.scorer(own or smallest_pack(), self._train.temperature, chunks, stem.policy)
        if own:
            tally.add_log_ratios(own, _log_ratio(logprobs_T, own))

    def _add_gains(self, own: Pack | None, chunks: int, stem: SharedPrefix, tally: Tally) -> None:
        pack = own or smallest_pack()
        gains_T = self.scorer(pack, 1.0, chunks, stem.policy)
        if self._train.needs_reference:
            gains_T = gains_T - self._method.with_reference(
                lambda scorer: scorer(pack, 1.0, chunks, stem.reference)
            )
        if own:
            tally.add_log_ratios(own, gains_T)

    def _add_gradient(
        self,
        sampled: int,
        ratios: dict[int, float] | None,
        own: Pack | None,
        chunks: int,
        stem: SharedPrefix,
        tally: Tally,
    ) -> None:
        loss_T, ratio_T = self._losses(own or smallest_pack(), chunks, stem, ratios if own else None)
        loss = loss_T.sum() * (1 / sampled if own else 0)
        self._backend.backward(loss)
        if own:
            tally.loss += loss.item()
            tally.ratio_excess += (ratio_T - 1).sum().item()
            tally.ratio_error = max(tally.ratio_error, (ratio_T - 1).abs().max().item())
            tally.computed_tokens += len(own.tokens)

    def _losses(
        self, pack: Pack, chunks: int, stem: SharedPrefix, ratios: dict[int, float] | None
    ) -> tuple[Tensor, Tensor]:
        """Each target's weighted loss, and its own ratio. The loss takes any `ratios`, by trajectory."""
        temperature = 1.0 if self._imitating else self._train.temperature
        reference_T = None
        if self._train.kl:
            reference_T = self._method.with_reference(
                lambda scorer: scorer(pack, temperature, chunks, stem.reference)
            )
        logprobs_T = self._backend.score(pack, temperature, chunks, stem.policy)
        advantages_T, weights_T = logprobs_T.new_tensor([pack.advantages, pack.weights])
        ratio_T = torch.ones_like(weights_T) if self._imitating else _log_ratio(logprobs_T, pack).exp()
        used_T = ratio_T.new_tensor([ratios[each] for each in pack.trajectories]) if ratios else ratio_T
        algorithm = algorithm_of(self._train, self._imitating)
        teacher_T2 = logprobs_T.new_tensor(pack.teacher) if pack.teacher else None
        loss_T = algorithm.loss(Targets(logprobs_T, used_T, advantages_T, teacher_T2), self._train)
        if reference_T is not None:
            loss_T = loss_T + self._train.kl * kl_penalty(logprobs_T, reference_T)
        return weights_T * loss_T, ratio_T


def _log_ratio(logprobs_T: Tensor, pack: Pack) -> Tensor:
    """A token whose probability under the sampler is not known counts as on-policy."""
    sampler_T = logprobs_T.new_tensor(pack.sampler_logprobs)
    log_ratio_T = (logprobs_T.detach() - sampler_T).clamp(max=20)  # or the ratio could overflow
    return log_ratio_T.masked_fill(sampler_T.isnan(), 0.0)


def _require_one_pass(own: Choice, ranks: Ranks) -> None:
    """Each rank checks its own. On different passes they would deal a batch differently, or hang."""
    first = ranks.broadcast(str(own.value).encode()).decode()
    with ranks.together():
        if own.value != first:
            raise MillraceError(
                f'its forward pass is "{own.value}" ({own.reason}), but that of rank 0 is "{first}"; '
                'give all ranks the same hardware and packages, or set dtype = "float32"'
            )


def _guest_layout(budget: Budget) -> MemoryLayout:
    """Waiting for a turn beats offloading, and beats starving the other jobs' activations."""
    with contextlib.suppress(MillraceError):
        layout = choose_layout(budget)
        if is_roomy(layout, budget) and (layout.offload == "none" or budget.train.offload != "auto"):
            return layout
    raise NoRoom("it does not fit beside the other jobs")


def _share_cores(cores: CoreShare, _layer: object, _inputs: object, output: Any) -> None:
    cores.rebalance()
    hidden = output[0] if isinstance(output, tuple) else output
    if hidden.requires_grad:
        hidden.register_hook(cores.rebalance)
