import json

import pytest
import safetensors.torch
import torch
from peft import PeftModel

from millrace_learner.autoconfig import memory
from millrace_learner.checkpoint.checkpoints import CheckpointFiles, Checkpoints, Start
from millrace_learner.training import methods
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import MillraceError
from millrace_schemas.messages.groups import Policy
from millrace_schemas.records.evaluations import Evaluation
from millrace_schemas.records.job import Job
from millrace_schemas.records.stored import Batch, Manifest
from millrace_services.storage.blobs import Blobs
from millrace_services.storage.layout import checkpoint_id
from millrace_services.storage.retention import note_optimizer, prune, versions_to_keep
from tests.learner.training import batch, gradients, saved, starter, unpacked_gradient, weights
from tests.tiny_models import reference_model, save_random_adapter


@pytest.fixture
def start(tiny_model, tmp_path):
    return starter(tiny_model, tmp_path, method="full", zero_stage=0)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_gradient_equals_that_of_the_saved_model_in_plain_transformers(start, tiny_model, tmp_path, family):
    trainer = start(family, temperature=0.7, kl=0.1)
    trainer.update(batch())
    plain = reference_model(saved(trainer, tmp_path).current.weights)
    expected = unpacked_gradient(plain, reference_model(tiny_model(family)), batch(), 0.7, 0.1)
    trainer.accumulate(batch())
    torch.testing.assert_close(gradients(trainer.parameters.values()), expected, atol=2e-5, rtol=1e-3)


def test_job_from_an_adapter_merges_it_and_keeps_it_as_reference_after_a_restart(start, tiny_model, tmp_path):
    adapted = save_random_adapter(tiny_model(), tmp_path / "adapter", 1)
    first = CheckpointFiles(adapter=tmp_path / "adapter")
    trainer = start(start=Start(first, first), kl=1, learning_rate=1e-3)
    ids = torch.tensor([[5, 6, 7]])
    merged = reference_model(saved(trainer, tmp_path).current.weights)
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    trainer.update(batch())
    checkpoint = saved(trainer, tmp_path)._replace(first=first)
    resumed = start(start=checkpoint, kl=1)
    resumed.accumulate(batch())
    expected = unpacked_gradient(reference_model(checkpoint.current.weights), adapted, batch(), kl=1)
    torch.testing.assert_close(gradients(resumed.parameters.values()), expected, atol=1e-4, rtol=1e-3)


def test_adapter_trains_on_full_weights_and_names_no_base(start, tmp_path):
    full = start()
    full.update(batch())
    under = saved(full, tmp_path).current
    lora = start(method="lora", start=Start(under, under))
    lora.update(batch())
    adapter = saved(lora, tmp_path).current.adapter
    plain = PeftModel.from_pretrained(reference_model(under.weights), adapter, is_trainable=True).eval()
    lora.accumulate(batch())
    expected = unpacked_gradient(plain, plain, batch())
    torch.testing.assert_close(gradients(lora.parameters.values()), expected, atol=2e-5, rtol=1e-3)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] is None


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_bfloat16_keeps_steps_too_small_for_it_also_through_a_restart(start, tmp_path, stage):
    def masters(trainer):
        state = safetensors.torch.load(b"".join(trainer.snapshot().optimizer))
        return torch.cat([each.flatten() for name, each in sorted(state.items()) if name.endswith("/master")])

    narrow = {"dtype": "bfloat16", "zero_stage": stage, "learning_rate": 1e-6}
    exact, trainer = start(learning_rate=1e-6), start(**narrow)
    before = masters(trainer)
    losses = [each.update(batch())["loss"] for each in (exact, trainer)]
    assert 1e-5 < abs(losses[0] - losses[1]) < 0.05
    assert torch.cosine_similarity(masters(trainer) - before, weights(exact) - before, 0) > 0.9
    assert torch.equal(masters(start(start=saved(trainer, tmp_path), **narrow)), masters(trainer))


def test_automatic_stage_and_refusal_follow_free_memory(start, tiny_model, monkeypatch):
    parameters = reference_model(tiny_model()).num_parameters()
    assert start(zero_stage="auto").plan[1].value == 1
    monkeypatch.setattr(memory, "free_memory", lambda: 18 * parameters)
    assert start(zero_stage="auto").plan[1].value == 0
    monkeypatch.setattr(methods, "load_model", lambda *_, **__: pytest.fail("it loaded the weights"))
    with pytest.raises(MillraceError, match="is free; set zero_stage = 0"):
        start(zero_stage=3)
    with pytest.raises(MillraceError, match='is free; set method = "lora"'):
        start(kl=0.1)


@pytest.mark.parametrize("store", ["file://{}/store", "memory://{}"])
async def test_checkpoints_stay_bounded_and_resume_from_any_store(start, tmp_path, store):
    blobs, train = Blobs(store.format(tmp_path)), TrainSpec(method="full", max_staleness=0, eval_every=2)
    job = Job(
        id="job-1",
        name="tiny",
        spec={"train": train.model_dump()},
        train_tasks="",
        eval_tasks="",
        first_version=0,
        versions={0: Policy("base")},
    )
    checkpoints, trainer = Checkpoints(blobs, job.id), start()
    trainer.update(batch())
    state = saved(trainer, tmp_path).optimizer
    for job.step in range(1, 15):
        job.checkpoint = checkpoint_id(job.step, "a")
        manifest = Manifest(checkpoint=job.checkpoint, parent=None, step=job.step, groups={}, metrics={})
        job.versions[job.step] = await checkpoints.write(job, trainer.snapshot(), Batch(groups=[]), manifest)
        if job.step % 2 == 0:
            await checkpoints.write_optimizer(manifest, state)
            note_optimizer(job, job.checkpoint)
            job.evals.append(Evaluation(step=job.step, reward=float(job.step == 4), count=1))
        job.versions = {step: job.versions[step] for step in versions_to_keep(job, train) & set(job.versions)}
        await prune(blobs, job)
    assert [int(name[:8]) for name in await blobs.names("jobs/job-1/weights")] == [4, 11, 12, 13, 14]
    assert len(await blobs.names("jobs/job-1/optimizers")) == 2
    resumed = start(start=await checkpoints.with_optimizer(await checkpoints.read(job), job.checkpoint))
    for each in (trainer, resumed):
        each.update(batch()[:9])
    torch.testing.assert_close(weights(resumed), weights(trainer))


@pytest.mark.parametrize("store", ["file://{}/store", "memory://{}"])
async def test_stream_that_breaks_leaves_no_file(tmp_path, store):
    def pieces():
        yield b"half"
        raise OSError("no space left")

    blobs = Blobs(store.format(tmp_path))
    with pytest.raises(OSError, match="no space"):
        await blobs.put("folder/file", pieces())
    assert await blobs.names("folder") == []
