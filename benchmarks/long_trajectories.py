"""What a long trajectory costs the learner: time against its turns, and memory against its tokens.

The template drops a reply's reasoning from later prompts, so no turn's tokens begin the next turn's. The
model is small and random, and its packs are cut to the size that a real model's have on a CPU.
"""

import argparse
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from millrace_learner.algorithms.examples import TrainingExample
from millrace_learner.data.packing import pack
from millrace_schemas.config.train import TrainSpec
from millrace_services.placement import activations
from millrace_services.process.memory import keep_freed_memory, prefer_huge_pages, return_freed_memory

VOCABULARY = 512  # a slice of many logits would be a fixed cost, and hide what grows
PACK_TOKENS = 1024
PROMPT, REASONING, ANSWER, OBSERVATION = 200, 60, 30, 110
PASSES = {"lora": "fused layers", "full": "transformers' layers"}


def save_model(folder: Path, layers: int, width: int, heads: int, head_width: int) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    config = AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        head_dim=head_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 2),
        max_position_embeddings=2**17,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def trajectory(turns: int) -> list[TrainingExample]:
    draw, examples = random.Random(0), []
    history = draw.choices(range(VOCABULARY), k=PROMPT)
    for _ in range(turns):
        reasoning, answer, observation = (
            draw.choices(range(VOCABULARY), k=count) for count in (REASONING, ANSWER, OBSERVATION)
        )
        examples.append(TrainingExample(history + reasoning + answer, [-9.0] * (REASONING + ANSWER), 1.0))
        history = history + answer + observation
    return examples


def warm_trainer(folder: Path, **train: Any) -> Any:
    prefer_huge_pages()
    keep_freed_memory()
    from millrace_learner.training.trainer import Trainer

    activations.LARGEST_PACK = PACK_TOKENS
    trainer = Trainer(str(folder), TrainSpec(**train), None, folder / "cores")
    trainer.update(trajectory(1))
    return trainer


def time_rows(folder: Path, counts: list[int]) -> list[str]:
    """Against the whole tree as one pack: recomputing its layers, and with memory for all activations."""
    save_model(folder, layers=4, width=256, heads=4, head_width=64)
    keeping, recomputing = warm_trainer(folder), warm_trainer(folder, activation_checkpointing=True)
    from millrace_learner.training import passes

    def timed(trainer: Any, turns: int) -> tuple[float, float]:
        examples, started = trajectory(turns), time.process_time()
        computed = trainer.update(examples)["computed_tokens"]
        return time.process_time() - started, computed

    by_default, rows = [timed(keeping, turns) for turns in counts], []
    keeping.pack_tokens = recomputing.pack_tokens = passes.ENOUGH_CPU_NODES = sys.maxsize
    for turns, (seconds, computed) in zip(counts, by_default, strict=True):
        (again, distinct), (kept, same) = timed(recomputing, turns), timed(keeping, turns)
        assert distinct == same == len(pack(trajectory(turns), sys.maxsize)[0].tokens)
        ratios = f"{computed / distinct:.2f} | {seconds:.1f} | {seconds / again:.2f} | {seconds / kept:.2f}"
        rows.append(f"| {turns} | {distinct:,} | {ratios} |")
    return rows


def growths(folder: Path, method: str, tokens: int) -> list[float]:
    """From idle to the peak, in GB: with a last turn of a tenth of `tokens`, and then of them all."""
    # One narrow head saves time. A mask or scores of tokens by tokens would still take gigabytes.
    save_model(folder, layers=2, width=128, heads=1, head_width=32)
    trainer = warm_trainer(folder, method=method)
    import torch

    def peak() -> float:
        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated() / 1e9
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    return_freed_memory()
    idle = torch.cuda.memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss
    turns, found = tokens // (10 * (ANSWER + OBSERVATION)), []
    for count in (turns, 10 * turns):
        earlier = peak()
        trainer.update(trajectory(count))
        assert peak() > earlier, "an earlier peak hides this one"
        found.append(peak() - idle / 1e9)
    return found


def main(turns: list[int], tokens: int, methods: list[str]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # CPU time then counts no waiting, and methods run side by side
    # A process for each measurement, as a peak is never forgotten.
    fresh = ProcessPoolExecutor(len(PASSES), multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        if turns:
            rows = fresh.submit(time_rows, Path(folder, "time"), turns).result()
            baselines = "times one pass that recomputes | times one that keeps all activations"
            print(f"| turns | distinct tokens | times computed | CPU seconds | {baselines} |")
            print("|---|---|---|---|---|---|", *rows, "", sep="\n", flush=True)
        measured = {each: fresh.submit(growths, Path(folder, each), each, tokens) for each in methods}
        print(f"| pass | GB at {tokens // 10:,} tokens | at {tokens:,} | times |\n|---|---|---|---|")
        for method, growth in measured.items():
            short, long = growth.result()
            print(f"| {PASSES[method]} | {short:.3f} | {long:.3f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="*", default=[10, 20, 30])
    parser.add_argument("--tokens", type=int, default=32_200, help="of the longer trajectory's last turn")
    parser.add_argument("--methods", choices=PASSES, nargs="*", default=list(PASSES))
    main(**vars(parser.parse_args()))
