"""The learner stage."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

from millrace_learner.job_run import JobRun, needs_a_learner
from millrace_schemas.job import Job
from millrace_services.hardware import prefer_huge_pages
from millrace_services.leases import claim_jobs
from millrace_services.stage import Stage

JOBS_AT_ONCE = 2  # each holds its own copy of its base model


def _return_memory() -> None:
    gc.collect()  # a model is full of reference cycles
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


async def serve(stage: Stage) -> None:
    prefer_huge_pages()
    compute = ThreadPoolExecutor(1, "learner")
    queueing: set[str] = set()

    async def train(job: Job) -> None:
        try:
            await JobRun(stage, job, compute, queueing).run()
        finally:
            compute.submit(_return_memory)

    await claim_jobs(stage, needs_a_learner, train, JOBS_AT_ONCE, queueing)
