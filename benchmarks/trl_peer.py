"""A job file on TRL's GRPOTrainer. Prints a JSON line at its start, and for each step and evaluation."""

import argparse
import gc
import json
import runpy
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl_episodes import play

from millrace.files.job_file import load_job
from millrace.files.tasks import load_tasks
from millrace_schemas.config.train import TrainSpec
from millrace_services.process.core_share import dismiss_helpers
from millrace_services.process.memory import keep_freed_memory

LEARNING_RATE = 1e-4  # Millrace's automatic rate for this model, unless the job sets one
EVALUATED_AT_ONCE = 50


def emit(kind: str, **data: float) -> None:
    print(json.dumps({"kind": kind, "time": time.time(), "data": data}), flush=True)


def named(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    return runpy.run_path(file)[name]


class Peer(TrainerCallback):
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._spec = options, load_job(options.job)
        tasks = load_tasks(self._spec)
        self._rows = [{"prompt": task.messages, "fields": task.fields} for task in tasks.train]
        self._held_out = list(tasks.eval)
        self._environment = self._spec.environment.class_ and named(self._spec.environment.class_)
        self._score = None if self._environment else named(self._spec.rewards[0].function)
        self._sampled: list[int] = []  # each trajectory's tokens
        self._tokens_seen = 0

    def trainer(self, train: TrainSpec, turns: int) -> GRPOTrainer:
        groups = int(train.groups_per_step)
        on_gpu = torch.cuda.is_available()
        # In bfloat16 on a CPU, the fused attention's backward pass is the slower.
        attention = self._options.attention or ("sdpa" if on_gpu or train.dtype == "float32" else "eager")
        micro_batch = min(self._options.micro_batch, groups * train.group_size)
        config = GRPOConfig(
            output_dir=str(self._options.job.parent / "trl"),
            max_steps=train.steps,
            seed=train.seed,
            num_generations=train.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=train.group_size * groups // micro_batch,
            max_completion_length=train.reply_tokens,
            learning_rate=LEARNING_RATE if train.learning_rate == "auto" else train.learning_rate,
            lr_scheduler_type="constant",
            temperature=train.temperature,
            beta=train.kl,
            gradient_checkpointing=False,
            bf16=on_gpu and train.dtype == "bfloat16",  # on a CPU, autocast's copies only slow it down
            model_init_kwargs={"dtype": train.dtype, "attn_implementation": attention},
            use_cpu=not on_gpu,
            use_transformers_continuous_batching=self._options.continuous_batching,
            transformers_continuous_batching_config={"max_memory_percent": 0.15},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=self._spec.base_model,
            reward_funcs=self._own_reward if self._environment else self._reward,
            rollout_func=partial(play, self._environment, turns) if self._environment else None,
            args=config,
            train_dataset=Dataset.from_list(self._rows),
            peft_config=LoraConfig(
                r=train.lora_rank, lora_alpha=2 * train.lora_rank, target_modules="all-linear"
            ),
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def run(self) -> None:
        train = self._spec.train
        if self._options.until is None:  # kernels are built on first use, which a rate should leave out
            small = {"steps": 1, "groups_per_step": 1, "group_size": 2, "max_tokens": 4}
            self.trainer(train.model_copy(update=small), 1).train()
            gc.collect()
        trainer = self.trainer(train, self._spec.environment.max_turns)
        trainer.add_callback(self)
        trainer.train()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        emit("begin", cpu_seconds=time.process_time())

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        dismiss_helpers()  # as Millrace does: continuous batching computes on another thread

    def on_step_end(self, _arguments: Any, state: Any, control: Any, **parts: Any) -> None:
        computed, self._tokens_seen = (
            state.num_input_tokens_seen - self._tokens_seen,
            state.num_input_tokens_seen,
        )
        emit(
            "step",
            trained_samples=len(self._sampled),
            trained_tokens=sum(self._sampled),
            computed_tokens=computed,
            cpu_seconds=time.process_time(),
        )
        if self._options.until is not None and state.global_step % self._spec.train.eval_every == 0:
            reward = self._evaluate(parts["model"], parts["processing_class"])
            emit("eval", step=state.global_step, reward=reward)
            control.should_training_stop |= reward >= self._options.until

    def _reward(self, completions: Any, completion_ids: Any, fields: Any, **_: Any) -> list[float]:
        self._sampled = [len(each) for each in completion_ids]
        return [self._score(each[0]["content"], **row) for each, row in zip(completions, fields, strict=True)]

    def _own_reward(self, own_reward: list[float], sampled: list[int], **_: Any) -> list[float]:
        self._sampled = sampled
        return own_reward

    @torch.no_grad()
    def _evaluate(self, model: Any, tokenizer: Any) -> float:
        """One greedy reply to each held-out task, with tasks of like length together."""
        tasks, rewards = sorted(self._held_out, key=lambda task: len(str(task.messages))), []
        for start in range(0, len(tasks), EVALUATED_AT_ONCE):
            batch = tasks[start : start + EVALUATED_AT_ONCE]
            inputs = tokenizer.apply_chat_template(
                [task.messages for task in batch],
                add_generation_prompt=True,
                padding=True,
                return_dict=True,
                return_tensors="pt",
                tokenizer_kwargs={"padding_side": "left"},
            ).to(model.device)
            ids = model.generate(
                **inputs, do_sample=False, use_cache=True, max_new_tokens=self._spec.train.reply_tokens
            )
            replies = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            rewards += [self._score(reply, **task.fields) for reply, task in zip(replies, batch, strict=True)]
        return fmean(rewards)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--attention", choices=["eager", "sdpa"])
    parser.add_argument("--continuous-batching", action="store_true")
    parser.add_argument("--until", type=float, help="evaluate, and stop at this held-out reward")
    keep_freed_memory()  # as Millrace's stages do
    Peer(parser.parse_args()).run()
