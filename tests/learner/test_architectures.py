"""Today's architectures on the fast paths, held equal to transformers and peft on one sequence at a time."""

import re

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.checkpoint.checkpoints import CheckpointFiles
from millrace_learner.data import packing, tree
from millrace_learner.distributed.launch import RankPlace, SharedFailure
from millrace_learner.distributed.ranks import Ranks
from millrace_learner.model.forward_pass import choose_forward_pass
from millrace_learner.training.methods import load_merged
from millrace_learner.training.trainer import Trainer
from millrace_schemas.config.train import TrainSpec
from millrace_services.architectures import narrow_weights
from tests.learner.training import saved, start_in, starter, unpacked_gradient
from tests.tiny_models import (
    ARCHITECTURES,
    FAMILIES,
    SIZE,
    reference_logprobs,
    reference_model,
    save_random_adapter,
    save_tiny_model,
)

FUSED = {"llama", "qwen3", "smollm3", "granite"}
SYSTEM = list(range(20, 34))
# A stem of 14 tokens with two packs on it, one of which branches, and a pack with no stem.
EXAMPLES = [
    TrainingExample([*SYSTEM, 40, 41, 3, 4, 3], [-6.0] * 3, 1.0),
    TrainingExample([*SYSTEM, 40, 41, 4, 4], [-6.0] * 2, -0.5),
    TrainingExample([*SYSTEM, 50, 51, 52, 53, 54, 3, 3], [-6.0] * 2, 0.7),
    TrainingExample([9, 200, 120], [-6.0] * 2, 1.0),
]
DISTINCT_INPUTS, ALL_INPUTS = 27, 57


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setitem(tree.BLOCK_NODES, "cpu", 5)
    monkeypatch.setattr(tree, "KEY_MULTIPLE", 4)
    monkeypatch.setattr(packing, "SHORTEST_STEM", 4)


def assert_same_gradient(trainer, plain, reference):
    trainer.pack_tokens = 8
    computed = trainer.accumulate(EXAMPLES)["computed_tokens"]
    assert computed == (DISTINCT_INPUTS if trainer.scorer.shares_prefixes else ALL_INPUTS)
    unpacked_gradient(plain, reference, EXAMPLES, 0.7, 0.1)
    expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    found = {name: each.grad for name, each in trainer.parameters.items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=2e-3)
    assert all(each.any() for each in found.values())


def assert_trains_as_in_peft(trainer, base, folder):
    trainer.update(EXAMPLES)
    adapter = saved(trainer, folder).current.adapter
    plain = PeftModel.from_pretrained(reference_model(base), adapter, is_trainable=True).eval()
    assert_same_gradient(trainer, plain, reference_model(base))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_adapter_has_the_gradient_that_it_has_in_peft(tiny_model, tmp_path, family):
    trainer = starter(tiny_model, tmp_path)(family, temperature=0.7, kl=0.1)
    assert trainer.scorer.choice.value == ("fused" if family in FUSED else "shared prefixes")
    assert_trains_as_in_peft(trainer, tiny_model(family), tmp_path)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_full_weights_have_the_plain_gradient_and_their_checkpoints_layout(tiny_model, tmp_path, family):
    trainer = starter(tiny_model, tmp_path)(
        family, method="full", zero_stage=0, temperature=0.7, kl=0.1, learning_rate=1e-3
    )
    assert trainer.scorer.choice.value == "shared prefixes"
    trainer.update(EXAMPLES)
    folder = saved(trainer, tmp_path).current.weights
    assert_same_gradient(trainer, reference_model(folder), reference_model(tiny_model(family)))
    assert shapes(f"{folder}/model.safetensors") == shapes(f"{tiny_model(family)}/model.safetensors")


def shapes(path):
    return {name: each.shape for name, each in safetensors.torch.load_file(path).items()}


@pytest.mark.parametrize("family", ["smollm3", "qwen3_moe"])
def test_weights_held_in_bfloat16_give_the_float32_gradient(tmp_path, monkeypatch, family):
    base = save_tiny_model(tmp_path / "base", family)
    reference_model(base).bfloat16().save_pretrained(base)
    monkeypatch.setattr(narrow_weights, "FLOAT32_SHARE", 0)
    trainer = starter(lambda _: base, tmp_path)(temperature=0.7, kl=0.1)
    assert trainer.scorer.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert (trainer.scorer.choice.value == "fused") == (family in FUSED)
    assert_trains_as_in_peft(trainer, base, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "forward_pass", "reason"),
    [
        ("ernie4_5", {}, "shared prefixes", "not fused: the logits would be off"),  # it rotates in pairs
        ("minimax", {"num_local_experts": 4}, "each sequence", "cannot share prefixes"),
        ("opt", {"ffn_dim": 32, "init_std": 0.2}, "each sequence", "holds all of a sequence's logits"),
    ],
)
def test_pass_that_fails_its_check_is_left_with_a_reason(
    tmp_path, monkeypatch, family, settings, forward_pass, reason
):
    monkeypatch.setitem(FAMILIES, family, SIZE | settings)
    base = save_tiny_model(tmp_path / "base", family)
    trainer = starter(lambda _: base, tmp_path)(temperature=0.7, kl=0.1)
    [choice] = [each for each in trainer.plan if each.name == "forward_pass"]
    assert choice.value == forward_pass
    assert reason in choice.reason
    assert_trains_as_in_peft(trainer, base, tmp_path)


def test_model_that_widens_its_logits_is_allowed_the_rounding_of_bfloat16(tiny_model):
    model = reference_model(tiny_model("llama")).bfloat16()
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits.float())
    assert choose_forward_pass(model, frozen=False).choice.value == "shared prefixes"


def test_rank_whose_pass_differs_from_the_first_ranks_stops_the_job(tiny_model, tmp_path):
    ranks = Ranks(RankPlace())
    ranks.place = RankPlace(rank=1, size=2)
    ranks.gather, ranks.broadcast = lambda own: [own, own], lambda _: b"each sequence"
    with pytest.raises(SharedFailure, match=r'rank 1: .*"fused".* rank 0 is "each sequence"'):
        Trainer(tiny_model("llama"), TrainSpec(dtype="float32", zero_stage=0), None, tmp_path, ranks)


def test_adapter_of_a_deep_mixture_of_experts_loads_in_peft(tmp_path):
    """From 20 targets on, peft shortens their names, and may then take a shared expert's for the experts'."""
    base = save_tiny_model(tmp_path / "base", "glm4_moe", num_hidden_layers=4)
    assert_trains_as_in_peft(starter(lambda _: base, tmp_path)(temperature=0.7, kl=0.1), base, tmp_path)


def test_experts_measure_kl_against_the_adapter_that_the_job_began_as(tiny_model, tmp_path):
    base = tiny_model("gpt_oss")
    first = save_random_adapter(base, tmp_path / "first", 1)
    save_random_adapter(base, tmp_path / "now", 2)
    start = start_in(tmp_path / "now")._replace(first=CheckpointFiles(tmp_path / "first"), optimizer=None)
    trainer = starter(tiny_model, tmp_path)(
        "gpt_oss", start, temperature=0.7, kl=0.1, activation_checkpointing=True
    )
    plain = PeftModel.from_pretrained(reference_model(base), tmp_path / "now", is_trainable=True).eval()
    assert_same_gradient(trainer, plain, first)


ATTENTION = {f"self_attn.{each}_proj" for each in "qkvo"}
GATED = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("family", "block", "expected"),
    [
        (
            "qwen3_5_moe",
            "model.language_model.layers.1",
            {
                *ATTENTION,
                "mlp.experts",
                "mlp.experts.base_layer",
                *(f"mlp.shared_expert.{each}" for each in GATED),
            },
        ),
        (
            "gemma4_moe",
            "model.language_model.layers.1",
            {
                "self_attn.q_proj",
                "self_attn.o_proj",
                "experts",
                "experts.base_layer",
                *(f"mlp.{each}" for each in GATED),
            },
        ),
    ],
)
def test_adapter_has_the_names_that_vllm_maps_and_no_others(tiny_model, tmp_path, family, block, expected):
    adapter = saved(starter(tiny_model, tmp_path)(family), tmp_path).current.adapter
    stored = shapes(adapter / "adapter_model.safetensors")
    found = [re.fullmatch(rf"base_model\.model\.{block}\.(.*)\.lora_A\.weight", name) for name in stored]
    assert {each[1] for each in found if each} == expected
    assert all(".language_model.layers." in name for name in stored)
    # vLLM takes the inner one for the gate and up projections: 4 experts of rank 4, on a model 32 wide.
    assert {shape for name, shape in stored.items() if "experts.base_layer.lora_A" in name} == {(16, 32)}


def test_adapter_as_the_first_release_stored_it_resumes_and_merges(tiny_model, tmp_path):
    """It was named after the text half alone, and had every linear layer but no expert."""
    base, folder = tiny_model("qwen3_5_moe"), tmp_path / "old"
    text = AutoModelForCausalLM.from_pretrained(base)
    linear = [
        name for name, each in text.model.named_modules(prefix="model") if type(each) is torch.nn.Linear
    ]
    torch.manual_seed(0)
    old = get_peft_model(
        text, LoraConfig(r=4, lora_alpha=8, target_modules=linear, init_lora_weights=False)
    ).eval()
    old.save_pretrained(folder)
    moments = {
        f"{name}/{moment}": torch.full_like(each, 0.5)
        for name, each in old.named_parameters()
        for moment in ("exp_avg", "exp_avg_sq")
        if each.requires_grad
    }
    safetensors.torch.save_file(moments | {"step": torch.tensor(3.0)}, folder / "optimizer")

    again = saved(starter(lambda _: base, tmp_path)(start=start_in(folder)), tmp_path)
    restored = safetensors.torch.load_file(again.optimizer)
    assert restored.pop("step") == 3
    assert [each.unique().item() for each in restored.values()] == [0.5] * len(moments)
    expected = reference_logprobs(old, SYSTEM, [3, 4])
    for model in (
        PeftModel.from_pretrained(reference_model(base), again.current.adapter),
        load_merged(base, CheckpointFiles(folder)),
    ):
        torch.testing.assert_close(reference_logprobs(model, SYSTEM, [3, 4]), expected, atol=1e-4, rtol=0)
