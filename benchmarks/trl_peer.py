"""A job file's first steps on TRL's GRPOTrainer. Prints the time at which each step ended."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from millrace.files.job_file import load_job
from millrace.files.tasks import load_tasks


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.time())


def main(job_file: Path, micro_batch: int) -> None:
    spec = load_job(job_file)
    train, tasks = spec.train, load_tasks(spec).train
    file, _, name = spec.rewards[0].function.rpartition(":")
    score = runpy.run_path(file)[name]

    def reward(completions: list[Any], fields: list[dict[str, Any]], **_: Any) -> list[float]:
        return [score(reply[0]["content"], **row) for reply, row in zip(completions, fields, strict=True)]

    config = GRPOConfig(
        output_dir=str(job_file.parent / "trl"),
        max_steps=train.steps,
        num_generations=train.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=train.group_size * train.groups_per_step // micro_batch,
        max_completion_length=train.max_tokens,
        learning_rate=1e-4,
        beta=0.0,
        gradient_checkpointing=False,
        bf16=train.dtype == "bfloat16",
        model_init_kwargs={"dtype": train.dtype},
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = StepClock()
    GRPOTrainer(
        model=spec.base_model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": task.messages, "fields": task.fields} for task in tasks]),
        peft_config=LoraConfig(
            r=train.lora_rank, lora_alpha=2 * train.lora_rank, target_modules="all-linear"
        ),
        callbacks=[clock],
    ).train()
    print(json.dumps(clock.times))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
