"""One of two ranks, each as on a node of its own. Rank 0 plays the cases, and writes down what came of them.

python -m tests.learner.two_ranks FOLDER LORA_MODEL FULL_MODEL
"""

import json
import os
import sys
import tempfile
import threading
from pathlib import Path

import torch

from millrace_learner import main
from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.checkpoint.checkpoints import Start
from millrace_learner.data import packing
from millrace_learner.data.random_adapter import RandomAdapter
from millrace_learner.distributed.launch import RankPlace, RanksLost, SharedFailure
from millrace_learner.loop.lockstep import LeadingTrainer, Lockstep
from millrace_learner.model import scorer
from millrace_learner.training import backends
from millrace_learner.training.trainer import Trainer
from millrace_schemas.config.train import TrainSpec
from millrace_services.process.settings import Settings
from tests.learner.training import batch, save
from tests.learner.unrewarded import examples_for

CASES = {
    "lora-0": {"zero_stage": 0},
    "lora-2": {"zero_stage": 2},
    "lora-3": {"zero_stage": 3},
    "full-1": {"zero_stage": 1, "method": "full"},
    "full-2": {"zero_stage": 2, "method": "full"},
    "full-3": {"zero_stage": 3, "method": "full"},
    "full-2-offload": {"zero_stage": 2, "method": "full", "offload": "optimizer"},
    "full-3-offload": {"zero_stage": 3, "method": "full", "offload": "all", "activation_checkpointing": True},
}
UNREWARDED = {
    "dpo": {"zero_stage": 3},
    "kto": {"zero_stage": 2, "method": "full"},
    "distillation": {"zero_stage": 0},  # its one example leaves a rank without a pack
}
HEAVY = 251  # rank 1 runs out of memory on a pack that holds this token twice
HEAVY_BATCH = [*batch(), *(TrainingExample([250, last, HEAVY, 3], [-6.0], 1.0) for last in (5, 6))]


def spec(**train):
    return TrainSpec(**{"dtype": "float32", "lora_rank": 3, "learning_rate": 0.01, "kl": 0.1} | train)


def compared_logprobs(trainer):
    packs = packing.pack(batch()[:1], 0)
    adapter = RandomAdapter(0.3) if trainer._train.method == "lora" else None
    return {"own": sum(trainer.logprobs(packs)), "random": sum(trainer.logprobs(packs, adapter))}


def play(trainer):
    """Uneven shares, an oversized pack, fewer packs than ranks, and a NaN on the last rank alone."""
    long = TrainingExample([2] * 30, [-6.0] * 12, 1.0)
    poisoned = TrainingExample([250, 3], [-6.0], float("nan"))
    metrics = []
    for trainer.pack_tokens, examples in (
        (20, [long, *batch()]),
        (1000, [long]),
        (1000, [*batch(), poisoned]),
        (1000, batch()),
    ):
        if metrics and isinstance(trainer, LeadingTrainer):
            trainer.begin(batch(), "rl")  # only the last guess is right
        compared = compared_logprobs(trainer)  # as in a job, while that gradient waits
        metrics.append((found := trainer.update(examples)) and found | compared)
    return metrics


def play_unrewarded(make_trainer, algorithm, **changes):
    """Two steps, so that the policy has left its reference."""
    trainer = make_trainer(spec(algorithm=algorithm, kl=0.0, **UNREWARDED[algorithm] | changes))
    trainer.pack_tokens, phase = 12, "rl" if algorithm == "distillation" else "supervised"
    metrics = [trainer.update(examples_for(algorithm), phase) for _ in range(2)]
    trainer.close()
    return [each[name] for each in metrics for name in ("loss", "gradient_norm")]


def lead(folder, models):
    lockstep = Lockstep(RankPlace.from_env(), folder / "cores")
    heartbeat = threading.Thread(target=lockstep.heartbeat.run, args=[60])
    heartbeat.start()
    found = {}
    try:
        LeadingTrainer(str(folder), spec(), Start(), lockstep)
    except SharedFailure as error:
        found["no model"] = str(error)
    for name, train in CASES.items():
        model = models[name[:4]]
        trainer = LeadingTrainer(model, spec(**train), Start(), lockstep)
        found[name] = play(trainer)
        checkpoint = save(trainer, folder / name)
        trainer.close()
        lockstep.keep_waiting()
        trainer = LeadingTrainer(model, spec(**train), checkpoint, lockstep)
        trainer.update(batch()[:9])
        save(trainer, folder / f"{name}-resumed")
        trainer.close()
    for name in UNREWARDED:
        found[name] = play_unrewarded(
            lambda train: LeadingTrainer(models["lora"], train, Start(), lockstep), name
        )
    for stage in (0, 1, 3):
        trainer = LeadingTrainer(models["full"], spec(zero_stage=stage), Start(), lockstep)
        trainer.pack_tokens = 8
        try:
            trainer.update(HEAVY_BATCH)
        except RanksLost:
            break
        found[f"squeezed-{stage}"] = trainer.pack_tokens
        save(trainer, folder / f"squeezed-{stage}")
        trainer.close()
        (folder / "found.json").write_text(json.dumps(found))


def follow():
    losses, restore = Trainer._losses, Trainer._restore_optimizer

    def run_out(trainer, pack, *others):
        if pack.tokens.count(HEAVY) > 1:
            raise torch.OutOfMemoryError("too heavy")
        return losses(trainer, pack, *others)

    def restore_from_own_disk(trainer, path):
        assert path.is_relative_to(tempfile.gettempdir())
        restore(trainer, path)

    Trainer._losses, Trainer._restore_optimizer = run_out, restore_from_own_disk
    main.follow(Settings(drain_seconds=0.1))


if __name__ == "__main__":
    backends.UNSHARDED_NUMBERS = 0  # or ZeRO 3 would shard nothing of a tiny model
    scorer.LOGITS_PER_CHUNK = 5 * 258
    packing.SHORTEST_STEM = 4
    main.LEAVE_SECONDS = 1
    if os.environ["RANK"] == "0":
        lead(Path(sys.argv[1]), {"lora": sys.argv[2], "full": sys.argv[3]})
        os._exit(0)  # as the stage does: broken process groups do not shut down cleanly
    else:
        follow()
