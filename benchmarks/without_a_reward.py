"""Trains a job with something else in place of its reward, and then scores each version with that reward.

    python benchmarks/without_a_reward.py JOB.toml judge --rewards benchmarks/judges/triage.toml

judge       The [[rewards]] of another file. Rows keep only the columns that the prompt reads.
fitted      A judge that is first fitted to ratings.
supervised  Imitates the liked replies among those same ratings.
teacher     On-policy distillation from a larger model, which first imitates the labels.
written     The job's own reward, for comparison.

Each rating is of another training task, whose reply is its label half of the time and otherwise a wrong one.
"""

import argparse
import inspect
import json
import random
import runpy
import tomllib
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from runs import fresh_home, train

from millrace.files.job_file import load_job
from millrace.files.tasks import load_tasks
from millrace.stack.session import gateway_session
from millrace_schemas.config.job import JobSpec
from millrace_schemas.messages.groups import Task
from millrace_services.datasets.shapes.templates import PLACEHOLDER
from millrace_services.process.settings import Settings

JUDGED_EVAL_ROWS = 16  # training rows, as a job must have some to evaluate on
TEACHER_STEPS, JUDGE_STEPS = 32, 40


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(each) + "\n" for each in rows), encoding="utf-8")
    return str(path)


def said(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


class Trial:
    def __init__(self, options: argparse.Namespace, seed: int, home: Path) -> None:
        self.options, self.seed, self.home = options, seed, home
        self.spec = load_job(options.job)
        self.tasks = load_tasks(self.spec)

    def job(self, name: str, **tables: Any) -> JobSpec:
        tables["train"] = {"seed": self.seed, "max_tokens": self.spec.train.max_tokens} | tables["train"]
        return JobSpec.model_validate({"name": name, "base_model": self.spec.base_model} | tables)

    def unlabelled(self) -> dict[str, Any]:
        columns = [each.strip() for each in PLACEHOLDER.findall(self.spec.data.prompt)]
        rows = [{name: each.fields[name] for name in columns} for each in self.tasks.train]
        return self.spec.data.model_dump(exclude_defaults=True, by_alias=True) | {
            "train": write_rows(self.home / "train.jsonl", rows[JUDGED_EVAL_ROWS:]),
            "eval": write_rows(self.home / "eval.jsonl", rows[:JUDGED_EVAL_ROWS]),
        }

    def length(self) -> dict[str, int]:
        return {"steps": self.options.steps or self.spec.train.steps, "eval_every": self.options.eval_every}

    def rewarded_by(self, rewards: list[dict[str, Any]]) -> JobSpec:
        settings = self.spec.train.model_dump(exclude_defaults=True) | self.length() | {"seed": self.seed}
        return self.job("policy", data=self.unlabelled(), rewards=rewards, train=settings)

    def ratings(self) -> list[dict[str, Any]]:
        draw, tasks = random.Random(self.seed), list(self.tasks.train)
        labels = sorted({each.fields[self.options.label] for each in tasks})
        rows = []
        for task in draw.sample(tasks, self.options.ratings):
            right, liked = task.fields[self.options.label], draw.random() < 0.5
            reply = right if liked else draw.choice([each for each in labels if each != right])
            rows.append({"messages": task.messages + said(reply), "label": liked})
        return rows

    def judge(self) -> JobSpec:
        return self.rewarded_by(tomllib.loads(self.options.rewards.read_text("utf-8"))["rewards"])

    def fitted(self) -> JobSpec:
        data = {"train": write_rows(self.home / "ratings.jsonl", self.ratings())}
        settings = {"algorithm": "judge", "steps": JUDGE_STEPS, "eval_every": JUDGE_STEPS // 2}
        job, run = train(self.job("taste", data=data, train=settings), self.home)
        agreement = {each["step"]: each["reward"] for each in job["evals"]}
        print(json.dumps({"judge's agreement": agreement, "seconds": round(run.seconds)}), flush=True)
        return self.rewarded_by([{"type": "fitted", "model": "taste"}])

    def supervised(self) -> JobSpec:
        liked = ({"messages": each["messages"]} for each in self.ratings() if each["label"])
        data = {"train": write_rows(self.home / "liked.jsonl", liked)}
        return self.job("policy", data=data, train={"objective": "supervised"} | self.length())

    def teacher(self) -> JobSpec:
        rows = [
            {"messages": each.messages + said(each.fields[self.options.label])} for each in self.tasks.train
        ]
        data = {
            "train": write_rows(self.home / "labels.jsonl", rows[JUDGED_EVAL_ROWS:]),
            "eval": write_rows(self.home / "labels-eval.jsonl", rows[:JUDGED_EVAL_ROWS]),
        }
        settings = {"objective": "supervised", "steps": TEACHER_STEPS, "eval_every": TEACHER_STEPS}
        spec = self.job("teacher", base_model=self.options.teacher, data=data, train=settings)
        version = train(spec, self.home)[0]["version"]
        print(json.dumps({"teacher": self.score([version])[0]["score"]}), flush=True)
        settings = {"algorithm": "distillation"} | self.length()
        return self.job("policy", data=self.unlabelled(), teacher={"model": version}, train=settings)

    def written(self) -> JobSpec:
        spec = self.rewarded_by([each.model_dump(by_alias=True) for each in self.spec.rewards])
        rows = [each.fields for each in self.tasks.train]
        write_rows(Path(spec.data.train), rows[JUDGED_EVAL_ROWS:])
        write_rows(Path(spec.data.eval), rows[:JUDGED_EVAL_ROWS])
        return spec

    def score(self, versions: list[str]) -> list[dict[str, Any]]:
        """Greedy replies to the held-out tasks, by the job's own Python reward."""
        [reward], tasks = self.spec.rewards, list(self.tasks.eval)
        file, name = reward.function.rsplit(":", 1)
        function = runpy.run_path(file)[name]
        wanted = set(inspect.signature(function).parameters)
        with gateway_session(Settings.from_env()) as gateway, ThreadPoolExecutor(32) as pool:

            def reply(version: str, task: Task) -> Any:
                request = {"model": version, "messages": task.messages, "temperature": 0}
                request["max_tokens"] = self.spec.train.max_tokens
                return gateway.post("/v1/chat/completions", request)["choices"][0]

            found = []
            for version in versions:
                choices = list(pool.map(reply, [version] * len(tasks), tasks))
                texts = [each["message"]["content"] or "" for each in choices]
                scores = [
                    function(text, **{key: task.fields[key] for key in wanted & task.fields.keys()})
                    for text, task in zip(texts, tasks, strict=True)
                ]
                found.append(
                    {
                        "score": round(sum(scores) / len(tasks), 3),
                        "cut_off": sum(each["finish_reason"] == "length" for each in choices),
                        "replies": Counter(texts).most_common(self.options.show),
                    }
                )
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", type=Path)
    parser.add_argument("way", choices=["judge", "fitted", "supervised", "teacher", "written"])
    parser.add_argument("--rewards", type=Path, help="for judge: a file with [[rewards]]")
    parser.add_argument("--label", default="desk", help="the column with the right reply")
    parser.add_argument("--ratings", type=int, default=300)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, help="by default, the job's")
    parser.add_argument("--eval-every", type=int, default=20)
    parser.add_argument("--show", type=int, default=5, help="how many of the commonest replies")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    if (options.way == "judge") != bool(options.rewards):
        parser.error("judge needs --rewards, and nothing else takes it")
    for seed in options.seeds:
        with fresh_home() as home:
            trial = Trial(options, seed, home)
            job, run = train(getattr(trial, options.way)(), home)
            print(json.dumps({"seed": seed, "seconds": round(run.seconds), "groups": job["groups"]}))
            evals = [each for each in job["evals"] if each["step"]]
            for each, found in zip(evals, trial.score([each["version"] for each in evals]), strict=True):
                print(json.dumps({"step": each["step"], "own_reward": each["reward"]} | found), flush=True)


if __name__ == "__main__":
    main()
