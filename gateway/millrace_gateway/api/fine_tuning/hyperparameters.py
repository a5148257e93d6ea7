"""OpenAI's hyperparameters as a job's `[train]` table. No I/O."""

import math
import secrets
from typing import Any

from pydantic import ValidationError

from millrace_schemas.api.fine_tuning import (
    DpoHyperparameters,
    FineTuneRequest,
    Hyperparameters,
    ReinforcementHyperparameters,
)
from millrace_schemas.config.algorithms import ALGORITHMS
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput

BATCH_SIZE = 8
EPOCHS = 3
GROUP_SIZE = 8
EVALUATIONS = 5  # of a reinforcement job
TRAJECTORY_TOKENS = 1024
OWN_KEYS = (
    "max_tokens",
    "thinking",
    "temperature",
    "learning_rate",
    "advantage",
    "method",
    "lora_rank",
    "dtype",
)
"""Of `[train]`, those that no parameter of OpenAI's sets."""


def resolved(request: FineTuneRequest, rows: int) -> Hyperparameters:
    """With a number for each "auto"."""
    automatic = Hyperparameters(batch_size=min(BATCH_SIZE, rows), n_epochs=EPOCHS, learning_rate_multiplier=1)
    chosen = automatic.model_dump() | request.asked.model_dump(exclude_defaults=True)
    if request.method.type == "dpo":
        return DpoHyperparameters.model_validate({"beta": ALGORITHMS["dpo"].beta} | chosen)
    if not request.method.reinforcement:
        return Hyperparameters(**chosen)
    interval = math.ceil(_steps(automatic.model_copy(update=chosen), rows) / EVALUATIONS)
    return ReinforcementHyperparameters.model_validate(
        {"compute_multiplier": 1, "eval_interval": interval, "eval_samples": 1} | chosen
    )


def train_spec(
    request: FineTuneRequest, chosen: Hyperparameters, rows: int, answer_tokens: int, thinks: bool = False
) -> TrainSpec:
    """`answer_tokens` is the length of the longest held-out answer. The model `thinks` by default, or not."""
    if other := next((key for key in request.train if key not in OWN_KEYS), None):
        raise BadInput(f"train.{other}: this parameter is not supported (these are: {', '.join(OWN_KEYS)})")
    table: dict[str, Any] = {
        "steps": _steps(chosen, rows),
        "groups_per_step": chosen.batch_size,
        "warmup": 0,
        "seed": secrets.randbelow(2**31) if request.seed is None else request.seed,
    }
    if chosen.learning_rate_multiplier != 1:
        table["learning_rate_multiplier"] = chosen.learning_rate_multiplier
    if isinstance(chosen, ReinforcementHyperparameters):
        table["group_size"] = round(GROUP_SIZE * float(chosen.compute_multiplier))
        table |= {"eval_every": chosen.eval_interval, "max_tokens": TRAJECTORY_TOKENS}
    else:
        # Only held-out replies are sampled, and one much longer than any answer is wrong already.
        table["max_tokens"] = min(10**6, answer_tokens * 5 // 4 + 16)
        table["eval_every"] = math.ceil(table["steps"] / int(chosen.n_epochs))
        if isinstance(chosen, DpoHyperparameters):
            table |= {"algorithm": "dpo", "beta": chosen.beta}
        else:
            table["objective"] = "supervised"
    thinking = request.train.get("thinking", "auto")
    if thinks if thinking == "auto" else thinking:
        table["max_tokens"] = "auto"  # which leaves room for the reasoning
    try:
        return TrainSpec.model_validate(table | request.train)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{'.'.join(map(str, ('train', *first['loc'][:1])))}: {first['msg']}") from error


def _steps(chosen: Hyperparameters, rows: int) -> int:
    return math.ceil(int(chosen.n_epochs) * rows / int(chosen.batch_size))
