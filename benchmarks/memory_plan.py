"""The memory plan's estimates beside the measured peaks of the learner and the embedded engine, in float32.

A peak is that of loading the model and working, above what the process holds after the same work on a tiny
model, which loads its libraries. On a CPU it leaves out the checkpoint's files, which the system can drop.
"""

import argparse
import gc
import math
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from gpu_models import SIZES, save_model

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
SIDES = {
    "lora": {},
    "4bit": {"quantize": "4bit"},
    "full": {"method": "full"},
    "sampler": None,
}
REPLIES, SAMPLED_TOKENS = 4, 4
TOLERANCE = 0.2


def learner_estimate(model: str, train: Any, trainer: Any, tokens: int) -> int:
    """From config.json alone, as `check --gpus` has it, for a pass of so many tokens."""
    from millrace_learner.autoconfig.memory import Machine
    from millrace_learner.distributed.ranks import ALONE
    from millrace_services.placement.activations import Activations
    from millrace_services.placement.learner_memory import MemoryLayout
    from millrace_services.placement.plan import budget_of
    from millrace_services.placement.shape import read_shape

    chosen, shape = {each.name: each.value for each in trainer.plan}, read_shape(model)
    budget, layout = (
        budget_of(shape, train, Machine.measure(train, ALONE), 1),
        MemoryLayout(chosen["zero_stage"]),
    )
    recomputing = chosen["activation_checkpointing"] == "on"
    passes = Activations(shape, budget, layout, chosen["forward_pass"] == "fused", recomputing)
    longer = max(passes.of(trainer.pack_tokens), passes.oversized.of(tokens))
    return budget.needed(layout) + (passes.of(tokens) if tokens <= trainer.pack_tokens else longer)


def learner(model: str, tokens: int, settings: dict[str, Any]) -> int:
    """One step on a group, of which half is its prompt. Gives the estimate."""
    from millrace_learner.algorithms.examples import TrainingExample
    from millrace_learner.training.trainer import Trainer
    from millrace_schemas.config.train import TrainSpec

    train = TrainSpec(dtype="float32", **settings)
    prompt, *replies = _texts([tokens // 2] + [tokens // 2 // REPLIES] * REPLIES)
    with tempfile.TemporaryDirectory() as cores:
        trainer = Trainer(model, train, None, Path(cores))
        trainer.update([TrainingExample(prompt + each, [math.nan] * len(each), 1.0) for each in replies])
    return learner_estimate(model, train, trainer, tokens)


def sampler(model: str, tokens: int) -> int:
    from engine_sides import Trial, embedded

    from millrace_services.placement.sampler_memory import embedded_memory
    from millrace_services.placement.shape import read_shape

    length = tokens // REPLIES
    generate = embedded(Trial(model, "float32", 1.0, REPLIES, length))
    generate(_texts([length - SAMPLED_TOKENS] * REPLIES), SAMPLED_TOKENS)
    return embedded_memory(read_shape(model), 4, tokens)


def measure(model: str, side: str, tokens: int) -> tuple[int, int]:
    """The estimate and the peak. Give it a process of its own."""
    from millrace_learner.main import KERNELS_KEPT
    from millrace_services.process import memory
    from millrace_services.process.logs import configure_logs

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries' logs stay out of the table
    configure_logs("benchmark", "warning")
    memory.prefer_huge_pages()
    memory.keep_freed_memory()
    memory.limit_kernels(KERNELS_KEPT)
    work = sampler if side == "sampler" else partial(learner, settings=SIDES[side])
    with tempfile.TemporaryDirectory() as tiny:
        save_model(SIZES["tiny"], Path(tiny), "cpu")
        work(tiny, 64)
    gc.collect()
    memory.return_freed_memory()
    peak = _follow_memory()
    return work(model, tokens), peak()


def _texts(lengths: list[int]) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(SIZES["tiny"].config["vocab_size"]), k=length) for length in lengths]


def _follow_memory() -> Callable[[], int]:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated

    def own() -> int:
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    def sample() -> None:
        while True:
            seen.append(own())
            time.sleep(0.02)

    seen = [own()]
    threading.Thread(target=sample, daemon=True).start()
    return lambda: max(seen) - seen[0]


def main(models: list[str], sides: list[str], tokens: int) -> bool:
    print("| model | side | estimate, GiB | measured | error |", "|---|---|---|---|---|", sep="\n")
    errors = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for model in models:
            for side in sides:
                estimate, peak = fresh.submit(measure, model, side, tokens).result()
                errors.append(estimate / peak - 1)
                sizes = f"{estimate / 2**30:.2f} | {peak / 2**30:.2f} | {errors[-1]:+.0%}"
                print(f"| {Path(model).name} | {side} | {sizes} |", flush=True)
    return max(map(abs, errors)) <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["lora", "sampler"])
    parser.add_argument("--tokens", type=int, default=384, help="Distinct tokens in the batch.")
    sys.exit(0 if main(**vars(parser.parse_args())) else 1)
