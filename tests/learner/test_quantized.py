"""QLoRA, held equal to plain arithmetic on weights that were rounded beforehand."""

import math

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel

from millrace_learner.algorithms.examples import examples_of
from millrace_learner.data.packing import smallest_pack
from millrace_schemas.config.train import TrainSpec
from millrace_services.architectures.adapter_targets import expert_targets, linear_targets
from millrace_services.architectures.quantized_weights import QuantizedWeight
from tests.learner.test_agreement import outcome, skip_silently
from tests.learner.test_job_run import Rig
from tests.learner.training import batch, gradients, saved, starter, unpacked_gradient, weights
from tests.pipeline import committed_manifests, job_record, scored_group
from tests.tiny_models import reference_model


@pytest.fixture
def start(tiny_model, tmp_path):
    return starter(tiny_model, tmp_path, quantize="4bit")


def rounded(base):
    model = reference_model(base)
    for weight in [
        *(each.weight for each in linear_targets(model).values()),
        *expert_targets(model).values(),
    ]:
        weight.data = dequantize_4bit(*quantize_4bit(weight.data.flatten(), quant_type="nf4")).view_as(weight)
    return model


@pytest.mark.parametrize(
    ("family", "forward_pass"),
    [("llama", "fused"), ("gpt2", "shared prefixes"), ("qwen3_moe", "shared prefixes")],
)
def test_gradient_is_that_of_the_rounded_model_on_policy(start, tiny_model, tmp_path, family, forward_pass):
    trainer = start(family)
    assert trainer.scorer.choice.value == forward_pass
    trainer.update(batch())
    adapter = saved(trainer, tmp_path).current.adapter
    plain = PeftModel.from_pretrained(rounded(tiny_model(family)), adapter, is_trainable=True)
    # A ratio at its ceiling of 2, for every token.
    certain = [each._replace(logprobs=[-math.inf] * len(each.logprobs)) for each in batch()]
    expected = unpacked_gradient(plain, plain, certain) / 2
    trainer.accumulate([each._replace(logprobs=[math.nan] * len(each.logprobs)) for each in batch()])
    assert (gradients(trainer.parameters.values()) - expected).norm() < 1e-3 * expected.norm()


def test_only_a_rated_reply_has_an_importance_ratio(start):
    """It may be from an old version."""
    trainer, train = start(), TrainSpec(quantize="4bit")
    sampled, rated = scored_group(0, [0, 1]), scored_group(1, [1])
    rated.baseline = 0.5
    assert trainer.accumulate(examples_of([sampled], train))["ratio_error"] == 0
    assert trainer.accumulate(examples_of([rated], train))["ratio_error"] > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_no_unpacked_weight_outlives_its_product(start, monkeypatch, family):
    unpacked = []

    def noted(*arguments):
        values = dequantize_4bit(*arguments)
        unpacked.append(torch.multiprocessing.reductions.StorageWeakRef(values.untyped_storage()))
        return values

    monkeypatch.setattr("bitsandbytes.functional.dequantize_4bit", noted)
    trainer = start(family, dtype="bfloat16")
    logprobs = trainer.scorer(smallest_pack(), 1.0)
    assert logprobs.requires_grad
    assert {each.expired() for each in unpacked} == {True}


def test_jobs_share_only_a_base_that_is_held_alike_and_resume_exactly(start, tmp_path):
    def frozen(trainer):
        return trainer.scorer.model.get_decoder().layers[0].mlp.up_proj.base_layer.weight

    first, plain = start(), start(quantize="none")
    first.update(batch())
    second = start(start=saved(first, tmp_path), zero_stage=2)
    assert isinstance(frozen(second), QuantizedWeight)
    assert not isinstance(frozen(plain), QuantizedWeight)
    embeddings = [
        each.scorer.model.get_input_embeddings().weight.untyped_storage() for each in (first, second)
    ]
    assert embeddings[0] is embeddings[1]
    for trainer in (first, second):
        trainer.update(batch())
    torch.testing.assert_close(weights(second), weights(first))


@pytest.mark.parametrize("is_skipped", [False, True])
async def test_agreement_is_as_strict_as_without_rounding(
    stage, replica, tiny_model, monkeypatch, is_skipped
):
    skip_silently(monkeypatch, lambda name: is_skipped and "down_proj" in name)
    await replica()
    job = job_record(tiny_model(), quantize="4bit", steps=1, groups_per_step=1, dtype="float32")
    job.ledger.issue_up_to(2)
    await stage.state.jobs.put(job.id, job)
    await (rig := Rig(stage, job)).send(0)
    step, reason = await outcome(rig)
    if is_skipped:
        assert "the adapter of mlp.down_proj has no effect" in reason
    else:
        assert (step, reason) == (1, None)
        assert committed_manifests(rig.store, "job-1", 1)[0].metrics["logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("key", "value"), [("method", "full"), ("zero_stage", 3), ("offload", "all"), ("max_staleness", 1)]
)
def test_settings_that_contradict_it_are_refused(key, value):
    with pytest.raises(ValueError, match=f'quantize = "4bit" .*, and {key} = .*; remove one'):
        TrainSpec(quantize="4bit", **{key: value})
