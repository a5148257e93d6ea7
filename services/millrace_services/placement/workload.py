"""What a plan needs to know of a job. The home keeps the newest, for a stack that starts without one."""

import contextlib
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput
from millrace_services.placement.shape import Shape, read_shape

WORKLOAD_FILE = "stack.workload.json"


class Workload(BaseModel):
    base_model: str
    shape: Shape
    train: TrainSpec = TrainSpec()
    helpers: list[Shape] = []  # judges and a teacher, which the embedded engine runs beside vLLM

    @classmethod
    def of(cls, spec: JobSpec) -> Self:
        helpers = []
        for model in {each.model for each in spec.helpers if not each.base_url} - {spec.base_model}:
            with contextlib.suppress(BadInput):  # a served name has no config; a wrong one fails the job
                helpers.append(read_shape(model))
        shape = read_shape(spec.base_model)
        return cls(base_model=spec.base_model, shape=shape, train=spec.train, helpers=helpers)

    @classmethod
    def newest(cls, home: Path) -> Self | None:
        with contextlib.suppress(FileNotFoundError, ValidationError):
            return cls.model_validate_json((home / WORKLOAD_FILE).read_bytes())
        return None
