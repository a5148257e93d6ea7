"""For pipeline.py: the real learner stage, with a trainer whose updates take no time."""

import sys
from types import ModuleType
from typing import Any

from millrace_learner.checkpoint.checkpoints import TrainerSnapshot
from millrace_learner.loop.agreement import Agreement
from millrace_learner.main import serve
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.records.job_progress import Choice
from millrace_services.process.settings import Settings
from millrace_services.runtime.stage import run_stage


class Trainer:
    vocabulary = 49152
    plan = warmup_plan = [Choice("trainer", "instant", "the benchmark leaves out the model's time")]

    def __init__(self, _base_model: str, train: TrainSpec, *_: Any, **__: Any) -> None:
        self.groups_per_step = train.groups_per_step

    def begin(self, _examples: list[Any], _phase: str) -> None:
        pass

    def update(self, examples: list[Any], _phase: str) -> dict[str, float]:
        return {"loss": 0.0, "trained_tokens": sum(len(each.logprobs) for each in examples)}

    def snapshot(self) -> TrainerSnapshot:
        return TrainerSnapshot({"adapter_config.json": b"{}"}, b"")

    def close(self) -> None:
        pass


async def agrees(*_: Any) -> float:
    """Neither side has a model to compare."""
    return 0.0


if __name__ == "__main__":
    module = sys.modules["millrace_learner.training.trainer"] = ModuleType("trainer")
    vars(module)["Trainer"] = Trainer
    Agreement.check = agrees  # type: ignore[method-assign]
    run_stage("learner", serve, Settings.from_env())
