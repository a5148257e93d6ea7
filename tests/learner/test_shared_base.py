import weakref

import pytest
import torch

from millrace_learner.autoconfig import memory
from millrace_learner.autoconfig.no_room import NoRoom
from millrace_learner.checkpoint.checkpoints import Start
from millrace_learner.training import methods
from millrace_learner.training.trainer import Trainer
from millrace_schemas.config.train import TrainSpec
from tests.learner.training import batch, saved, starter, weights
from tests.tiny_models import reference_model, save_tiny_model


@pytest.fixture
def model(tmp_path):
    """One that no other test's trainer holds."""
    return save_tiny_model(tmp_path / "model")


@pytest.fixture
def start(model, tmp_path):
    return starter(lambda _: model, tmp_path)


def frozen(trainer):
    return trainer.scorer.model.get_input_embeddings().weight.untyped_storage()


def test_jobs_side_by_side_share_the_base_and_update_as_each_would_alone(start):
    jobs = [
        {"lora_rank": 2, "kl": 0.5},
        {"lora_rank": 8, "kl": 0.1, "zero_stage": 2, "seed": 1, "activation_checkpointing": True},
        {"lora_rank": 4, "zero_stage": 3},
    ]
    batches, alone = [batch(), batch()[9:], batch()[:9]], []
    for job in jobs:
        trainer = start(**job)
        alone.append(([trainer.update(each) for each in batches], weights(trainer)))
        trainer.close()
    trainers = [start(**job) for job in jobs]
    assert frozen(trainers[0]) is frozen(trainers[1]) is not frozen(trainers[2])
    rounds = [[trainer.update(each) for trainer in trainers] for each in batches[:2]]
    for number, (metrics, expected) in enumerate(alone):  # each goes on after those before it have left
        assert [*(each[number] for each in rounds), trainers[number].update(batches[2])] == metrics
        assert torch.equal(weights(trainers[number]), expected)
        trainers[number].close()


def test_base_is_read_once_and_freed_with_its_last_job(start, monkeypatch):
    first = start(zero_stage=1)
    monkeypatch.setattr(methods, "load_model", lambda *_, **__: pytest.fail("it read the weights again"))
    second, base = start(), weakref.ref(frozen(first))
    for trainer in (first, second):
        trainer.update(batch())
        assert base() is not None
        trainer.close()
    assert base() is None


def test_other_weights_or_another_dtype_get_a_base_of_their_own(start, tmp_path):
    full = start(method="full")
    copies = [saved(full, tmp_path).current._replace(weights_key="jobs/a/weights/1") for _ in range(2)]
    trainers = [start(), start(dtype="bfloat16"), *(start(start=Start(each)) for each in copies)]
    assert len({frozen(each).data_ptr() for each in trainers}) == 3
    assert frozen(trainers[2]) is frozen(trainers[3])


def test_guest_needs_room_for_its_adapter_alone_where_its_base_is_loaded(start, model, tmp_path, monkeypatch):
    def guest():
        return Trainer(model, TrainSpec(lora_rank=1, dtype="float32"), None, tmp_path / "cores", guest=True)

    parameters = reference_model(model).num_parameters()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda: 3 * parameters)
        with pytest.raises(NoRoom):
            guest()
    host = start()
    monkeypatch.setattr(memory, "free_memory", lambda: 3 * parameters)
    assert frozen(guest()) is frozen(host)
