"""Trainers of tiny models, a batch for them, and the plain arithmetic that they are held equal to."""

import hashlib
import random
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.checkpoint.checkpoints import CheckpointFiles, Start
from millrace_learner.training.trainer import Trainer
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.stored import Checksum
from millrace_services.storage.layout import ADAPTER_CONFIG
from tests.tiny_models import reference_logprobs


def starter(tiny_model, folder, **defaults):
    def start(family="llama", start=None, **train):
        spec = TrainSpec(**{"dtype": "float32", "lora_rank": 4, "learning_rate": 0.01} | defaults | train)
        return Trainer(tiny_model(family), spec, start, folder / "cores")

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
                TrainingExample(prompt + reply, [draw.uniform(-8, -5) for _ in reply], draw.uniform(-1, 1))
            )
    return examples


def saved(trainer, parent):
    return save(trainer, Path(tempfile.mkdtemp(dir=parent)))


def save(trainer, folder):
    """Its checkpoint, as a restart finds it."""
    snapshot = trainer.snapshot()
    folder.mkdir(exist_ok=True)
    for name, content in (snapshot.files | {"optimizer": snapshot.optimizer}).items():
        data = content.read_bytes() if isinstance(content, Path) else content
        if isinstance(content, Path):
            assert snapshot.spooled[content] == Checksum(len(data), hashlib.sha256(data).hexdigest())
        (folder / name).write_bytes(data if isinstance(data, bytes) else b"".join(data))
    return start_in(folder)


def start_in(folder):
    version = (
        CheckpointFiles(adapter=folder)
        if (folder / ADAPTER_CONFIG).exists()
        else CheckpointFiles(weights=folder)
    )
    return Start(version, optimizer=folder / "optimizer")


def weights(trainer):
    """All that it trains, as it would save them."""
    *_, file = trainer.snapshot().files.values()
    return torch.cat([each.flatten() for _, each in sorted(safetensors.torch.load(b"".join(file)).items())])


def gradients(parameters):
    return torch.cat([each.grad.flatten() for each in parameters if each.grad is not None])


def unpacked_gradient(model, reference, examples, temperature=1.0, kl=0.0):
    total = sum(len(example.logprobs) for example in examples)
    for tokens, sampler, advantage, *_ in examples:
        prompt, sampled = tokens[: -len(sampler)], tokens[-len(sampler) :]
        with torch.no_grad():
            base = reference_logprobs(reference, prompt, sampled, temperature)
        logprobs = reference_logprobs(model, prompt, sampled, temperature)
        ratio = (logprobs.detach() - torch.tensor(sampler)).exp().clamp(max=2)
        penalty = (base - logprobs).exp() - (base - logprobs) - 1
        ((kl * penalty - ratio * advantage * logprobs).sum() / total).backward()
    return gradients(model.parameters())
