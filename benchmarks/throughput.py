"""Samples trained a second: Millrace's whole pipeline beside TRL's GRPOTrainer, one after the other.

    python benchmarks/throughput.py JOB.toml

Both get the job's model, tasks, reward, batch, dtype and LoRA rank, and every core. Start-up, the first steps
and evaluation are left out on both sides. TRL is credited with every sample, though tied groups give it no
gradient; Millrace only with the samples of groups that it trained on.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from runs import first_rows, fresh_home, measure, step_events, train, write_job

from millrace.files.job_file import load_job
from millrace_schemas.job_spec import JobSpec

WARM_UP_STEPS = 2


def millrace(spec: JobSpec, steps: int) -> dict[str, float]:
    # Two more steps follow the measured ones, as the last have no sampling going on beside them.
    spec.train.steps = spec.train.eval_every = WARM_UP_STEPS + steps + 2
    with fresh_home() as home:
        spec.data.eval = first_rows(spec.data.eval or spec.data.train, 4, home / "eval.csv")
        _, run = train(spec, home)
        start, *measured = step_events()[WARM_UP_STEPS - 1 : -2]
    seconds = measured[-1]["time"] - start["time"]
    return {
        "trained_per_second": sum(each["data"]["trained_samples"] for each in measured) / seconds,
        "sampled_per_second": sum(each["data"]["samples"] for each in measured) / seconds,
        "seconds_per_step": seconds / steps,
        "peak_gb": run.peak_gb,
    }


def trl(spec: JobSpec, steps: int, micro_batch: int) -> dict[str, float]:
    spec.train.steps = 1 + steps
    with fresh_home() as home:
        peer = Path(__file__).with_name("trl_peer.py")
        run = measure([sys.executable, str(peer), str(write_job(spec, home / "job.toml")), str(micro_batch)])
    times = json.loads(run.output.splitlines()[-1])
    seconds = (times[-1] - times[0]) / steps
    samples = spec.train.group_size * int(spec.train.groups_per_step)
    return {"trained_per_second": samples / seconds, "seconds_per_step": seconds, "peak_gb": run.peak_gb}


def report(name: str, figures: dict[str, float]) -> float:
    print(json.dumps({"run": name} | {key: round(value, 2) for key, value in figures.items()}), flush=True)
    return figures["trained_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "job", type=Path, help="a job with CSV data, one Python reward and groups_per_step set"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=20, help="measured steps of Millrace")
    parser.add_argument(
        "--trl-steps", type=int, default=2, help="measured steps of TRL, for each micro-batch"
    )
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[8, 16], help="the best counts")
    options = parser.parse_args()
    spec = load_job(options.job)
    spec.train.dtype = os.environ["MILLRACE_ENGINE_DTYPE"] = options.dtype
    ours = report("millrace", millrace(spec.model_copy(deep=True), options.steps))
    theirs = max(
        report(f"trl, micro-batch {size}", trl(spec, options.trl_steps, size))
        for size in options.trl_micro_batches
    )
    print(json.dumps({"times_trl": round(ours / theirs, 1)}))


if __name__ == "__main__":
    main()
