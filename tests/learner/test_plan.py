import pytest
import torch
from msgspec.structs import replace
from transformers import AutoConfig

from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.autoconfig import plan
from millrace_learner.autoconfig.memory import Machine, count_parameters
from millrace_learner.checkpoint.checkpoints import Start
from millrace_learner.data.packing import pack
from millrace_learner.training.methods import METHODS
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError
from millrace_schemas.records.job_progress import Choice
from millrace_services.placement.activations import Activations, always_recomputes
from millrace_services.placement.gpus import named_gpus
from millrace_services.placement.learner_memory import Budget, MemoryLayout, choose_layout
from millrace_services.placement.plan import CONTEXT_BYTES, budget_of, place
from millrace_services.placement.shape import read_shape, shape_of
from millrace_services.placement.workload import Workload
from millrace_services.process.settings import Settings
from tests.gpus import CONFIGS
from tests.learner.training import starter
from tests.tiny_models import save_tiny_model

GIB = 2**30


def on_gpus(billions, ranks, method="full", host_gib=500, **train):
    parameters = int(billions * 1e9)
    machine = Machine(True, Choice("dtype", "bfloat16", ""), 80 * GIB, host_gib * GIB)
    trained = parameters if method == "full" else parameters // 200
    return Budget(TrainSpec(method=method, **train), machine, ranks, parameters, trained)


@pytest.mark.parametrize(
    ("budget", "layout"),
    [
        (on_gpus(1, 8), MemoryLayout(1)),
        (on_gpus(5, 8), MemoryLayout(2)),
        (on_gpus(8, 8), MemoryLayout(3)),
        (on_gpus(4, 1), MemoryLayout(0)),
        (on_gpus(5, 1), MemoryLayout(2, "optimizer")),
        (on_gpus(70, 8), MemoryLayout(3, "all")),
        (on_gpus(8, 8, "lora"), MemoryLayout(0)),
        (on_gpus(70, 8, "lora"), MemoryLayout(3)),
        (on_gpus(1, 8, offload="optimizer"), MemoryLayout(2, "optimizer")),
        (on_gpus(1, 8, zero_stage=3), MemoryLayout(3)),
    ],
)
def test_layout_follows_the_model_and_the_ranks(budget, layout):
    assert choose_layout(budget) == layout


def test_plan_gives_the_estimate_and_recomputes_only_where_memory_is_short():
    [stage] = plan.explain_layout(MemoryLayout(3), on_gpus(8, 8))
    assert stage.reason.endswith("about 22.4 GiB on each of 8 ranks, of 80.0 GiB free")
    assert plan.choose_recomputing(MemoryLayout(3), on_gpus(8, 8)).value == "as needed"
    assert plan.choose_recomputing(MemoryLayout(0), on_gpus(4, 1)).value == "on"


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (on_gpus(14, 8, zero_stage=1), "on each of 8 ranks, and 80.0 GiB is free; set zero_stage = 3"),
        (on_gpus(5, 1, offload="none"), 'set zero_stage = 2 and offload = "optimizer"'),
        (on_gpus(70, 8, host_gib=100), "of host memory on each of 8 ranks, and 100.0 GiB is free"),
    ],
)
def test_job_that_cannot_fit_is_told_what_would(budget, message):
    with pytest.raises(MillraceError, match=message):
        choose_layout(budget)


def test_offload_without_its_stage_is_refused():
    with pytest.raises(ValueError, match='offload = "all" needs zero_stage = 3'):
        TrainSpec(offload="all", zero_stage=2)


def test_packs_are_the_same_whether_or_not_vllm_has_taken_its_part_of_the_card():
    shape, card = shape_of(CONFIGS["8B"]), named_gpus("H100", Settings())
    planned = place(Workload(base_model="8B", shape=shape), card)
    first = planned.budget
    second = first._replace(machine=replace(first.machine, free=planned.learner - CONTEXT_BYTES))
    assert not always_recomputes(planned.layout, second)
    packs = [Activations(shape, each, planned.layout, True, False).pack_tokens for each in (first, second)]
    assert packs[0] == packs[1] > 2048


@pytest.mark.parametrize(
    ("family", "train"),
    [
        ("llama", {"dtype": "float32"}),
        ("qwen3", {}),
        ("qwen3", {"zero_stage": 3}),
        ("qwen3_moe", {}),
        ("llama", {"method": "full"}),
    ],
)
def test_estimate_of_a_token_is_close_to_what_autograd_saves(tmp_path, family, train):
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384, "num_hidden_layers": 6}
    model = save_tiny_model(tmp_path / "model", family, **sizes)
    spec = TrainSpec(**{"dtype": "bfloat16", "lora_rank": 1} | train)
    scorer = METHODS[spec.method](model, spec, Start(), spec.dtype, "cpu", spec.zero_stage == 3).scorer

    def saved_bytes(tokens):
        storages = set()
        one = pack([TrainingExample([n, 1, 1], [0.0], 1.0) for n in range(tokens // 2)], tokens)[0]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.add(x.untyped_storage()), id):
            scorer(one, 1.0)
        return sum(each.nbytes() for each in storages)

    shape, machine = read_shape(model), Machine(False, Choice("dtype", spec.dtype, ""), GIB, GIB)
    fused = scorer.choice.value == "fused"
    passes = Activations(shape, budget_of(shape, spec, machine, 1), MemoryLayout(0), fused, False)
    estimate = (passes.of(32) - passes.of(16)) * 6 / 7  # it adds a layer, for the backward pass
    assert estimate == pytest.approx(saved_bytes(32) - saved_bytes(16), rel=0.25)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe"])
def test_estimate_counts_the_adapter_that_is_trained(tiny_model, tmp_path, family):
    trained = sum(each.numel() for each in starter(tiny_model, tmp_path)(family).parameters.values())
    assert count_parameters(AutoConfig.from_pretrained(tiny_model(family)), 4)[1] == trained


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "glm4_moe", "gpt_oss", "granite"])
def test_arithmetic_on_the_config_comes_close_to_the_real_count(tiny_model, family):
    parameters, adapter = count_parameters(AutoConfig.from_pretrained(tiny_model(family)), 1)
    shape = read_shape(tiny_model(family))
    assert (shape.parameters, shape.adapter) == pytest.approx((parameters, adapter), rel=0.1)
