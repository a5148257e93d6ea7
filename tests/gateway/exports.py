"""Versions with random but effective training, and their exports."""

import asyncio

import torch
from msgspec.structs import replace

from millrace.cli.models.export import export_version
from millrace.gateway_client import GatewayClient
from millrace_learner.checkpoint.checkpoints import Checkpoints, Start, TrainerSnapshot
from millrace_learner.checkpoint.tensor_file import Deferred
from millrace_learner.training.methods import METHODS
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.stored import Batch, Manifest, ModelRecord
from millrace_services.storage.layout import checkpoint_id
from tests.gateway.conftest import KEY
from tests.pipeline import job_record


async def add_version(deployment, name, base, method="lora", spread=0.05, dtype="float32", **policy):
    """Stores `name@1`, with each trained weight moved by about `spread`. Gives the learner's model."""
    job = replace(job_record(base, method=method), id=f"job-{name}", name=name, step=1, status="succeeded")
    job.tidied, job.versions[0] = True, replace(job.versions[0], **policy)
    train = TrainSpec(method=method, lora_rank=8)
    learner = METHODS[method](job.versions[0].base, train, Start(), dtype, "cpu", True)
    trained = {key: each.data for key, each in learner.model.named_parameters() if each.requires_grad}
    torch.manual_seed(1)  # not the seed of the rounding
    for each in trained.values():
        each += spread * torch.randn_like(each)
    deferred = {key: Deferred(each.shape, each.dtype, each.detach) for key, each in trained.items()}
    manifest = Manifest(checkpoint=checkpoint_id(1, "a"), parent=None, step=1, groups={}, metrics={})
    snapshot, checkpoints = (
        TrainerSnapshot(learner.files(deferred), b""),
        Checkpoints(deployment.stage.blobs, job.id),
    )
    job.versions[1] = await checkpoints.write(job, snapshot, Batch(groups=[]), manifest)
    await deployment.stage.state.jobs.put(job.id, job)
    await deployment.stage.state.models.put(name, ModelRecord(name=name, jobs={job.id: 0}))
    learner.base.set_attn_implementation("eager")
    return learner.model


async def export(deployment, name, merged=False, dtype=None):
    folder = deployment.folder / f"{name}-{merged}-{dtype}"
    with GatewayClient(deployment.url, KEY) as gateway:
        await asyncio.to_thread(export_version, gateway, f"{name}@1", folder, merged, print, dtype)
    return folder
