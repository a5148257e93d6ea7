import json
import random
import sys

import pytest
import torch
from peft import PeftModel

from millrace_learner import scorer, tree_attention
from millrace_learner.advantages import Example
from millrace_learner.backends import TorchBackend
from millrace_learner.packing import pack
from millrace_learner.trainer import Trainer
from millrace_schemas.errors import MillraceError
from millrace_schemas.job_spec import TrainSpec
from tests.tiny_models import FAMILIES, reference_logprobs, reference_model


@pytest.fixture
def start(tiny_model, tmp_path):
    def start(family="llama", snapshot=None, **train):
        spec = TrainSpec(**{"dtype": "float32", "lora_rank": 4, "learning_rate": 0.01} | train)
        return Trainer(tiny_model(family), spec, snapshot, tmp_path / "cores")

    return start


def batch():
    """Three tasks under one system prompt, with attempts that repeat, branch, and extend one another."""
    draw = random.Random(0)
    system = draw.choices(range(2, 250), k=9)
    examples = []
    for _ in range(3):
        prompt = system + draw.choices(range(2, 250), k=draw.randint(1, 8))
        for _ in range(6):
            reply = draw.choices([3, 4], k=draw.randint(1, 4))
            examples.append(
                Example(prompt + reply, [draw.uniform(-8, -5) for _ in reply], draw.uniform(-1, 1))
            )
    return examples


def as_plain_peft(trainer, base, folder):
    snapshot = trainer.snapshot()
    (folder / "adapter_config.json").write_bytes(snapshot.config)
    (folder / "adapter_model.safetensors").write_bytes(snapshot.weights)
    return PeftModel.from_pretrained(reference_model(base), folder, is_trainable=True).eval()


def gradients(parameters):
    return torch.cat([each.grad.flatten() for each in parameters if each.requires_grad])


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.parameters.values()])


def unpacked_gradient(model, examples, temperature=1.0, kl=0.0):
    total = sum(len(example.logprobs) for example in examples)
    for tokens, sampler, advantage in examples:
        prompt, sampled = tokens[: -len(sampler)], tokens[-len(sampler) :]
        with torch.no_grad(), model.disable_adapter():
            base = reference_logprobs(model, prompt, sampled, temperature)
        logprobs = reference_logprobs(model, prompt, sampled, temperature)
        ratio = (logprobs.detach() - torch.tensor(sampler)).exp().clamp(max=2)
        penalty = (base - logprobs).exp() - (base - logprobs) - 1
        ((kl * penalty - ratio * advantage * logprobs).sum() / total).backward()
    return gradients(model.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_gradient_equals_unpacked(start, tiny_model, tmp_path, monkeypatch, family):
    monkeypatch.setitem(tree_attention.BLOCK_NODES, "cpu", 7)
    monkeypatch.setattr(scorer, "LOGITS_PER_CHUNK", 5 * 258)
    trainer = start(family, temperature=0.7, kl=0.1)
    trainer.update(batch())
    expected = unpacked_gradient(as_plain_peft(trainer, tiny_model(family), tmp_path), batch(), 0.7, 0.1)
    trainer.accumulate(batch())
    assert expected.norm() > 0.01
    torch.testing.assert_close(gradients(trainer.parameters.values()), expected, atol=2e-5, rtol=1e-3)


def test_any_number_of_micro_batches_gives_the_same_gradient(start):
    trainer = start()
    trainer.update(batch())
    by_count = {}
    for trainer.pack_tokens in (1000, 40, 20, 18, 1):
        trainer.accumulate(batch())
        by_count[len(pack(batch(), trainer.pack_tokens))] = gradients(trainer.parameters.values())
    assert len(by_count) >= 4
    for gradient in by_count.values():
        torch.testing.assert_close(gradient, by_count[1], atol=1e-5, rtol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
def test_plain_torch_makes_the_same_update_as_deepspeed_and_says_so(start, monkeypatch):
    deepspeed = pytest.importorskip("deepspeed")
    real = start()
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    plain = start()
    monkeypatch.undo()
    assert isinstance(real._backend, deepspeed.DeepSpeedEngine)
    assert isinstance(plain._backend, TorchBackend)
    assert "DeepSpeed did not start" in plain.plan[0].reason
    large = [example._replace(advantage=example.advantage * 50) for example in batch()]
    for trainer in (real, plain):
        trainer.pack_tokens = 20
        assert trainer.update(large)["gradient_norm"] > 1
        trainer.update(batch())
    torch.testing.assert_close(weights(real), weights(plain), atol=1e-4, rtol=0)


def test_restart_continues_exactly_with_its_optimizer_state(start):
    first = start()
    first.update(batch())
    snapshot = first.snapshot()
    resumed, forgetful = start(snapshot=snapshot), start(snapshot=snapshot._replace(optimizer=None))
    for trainer in (first, resumed, forgetful):
        trainer.update(batch()[:9])
    torch.testing.assert_close(weights(resumed), weights(first))
    assert not torch.allclose(weights(forgetful), weights(first), atol=1e-4)


def test_job_from_an_earlier_version_keeps_its_rank(start):
    trainer = start(snapshot=start().snapshot(), lora_rank=8)
    assert json.loads(trainer.snapshot().config)["r"] == trainer.plan[-1].value == 4


def test_nan_gradient_skips_the_step_and_leaves_no_trace(start):
    disturbed, clean = start(), start()
    assert disturbed.update([batch()[0]._replace(advantage=float("nan"))]) is None
    for trainer in (disturbed, clean):
        trainer.update(batch())
    torch.testing.assert_close(weights(disturbed), weights(clean))


@pytest.mark.parametrize("in_backward", [False, True])
def test_out_of_memory_is_split_and_retried(start, in_backward):
    squeezed, roomy = start(), start()

    def run_out(*_):
        raise torch.OutOfMemoryError

    def limit(_module, inputs, output):
        if len(inputs[0].tokens) > 25:
            output.register_hook(run_out) if in_backward else run_out()

    squeezed.scorer.register_forward_hook(limit)
    for trainer in (squeezed, roomy):
        trainer.update(batch())
    assert squeezed.pack_tokens <= 25
    torch.testing.assert_close(weights(squeezed), weights(roomy), atol=1e-4, rtol=0)
    with pytest.raises(MillraceError, match="does not fit in memory"):
        squeezed.update([Example(list(range(2, 60)), [-1.0], 1.0)])


def test_bfloat16_base_trains_a_float32_adapter(start):
    trainer = start(dtype="bfloat16")
    before = weights(trainer)
    trainer.update(batch())
    assert weights(trainer).dtype == torch.float32
    assert not torch.equal(before, weights(trainer))
    assert trainer.plan[0].value == start().plan[0].value
