"""A job file that fits a judge to its rewards' verdicts. The scripted endpoint also plays the gateway."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from millrace.cli.jobs import judging
from millrace_schemas.config.job import JobSpec


@pytest.fixture
def job_file(judge, tmp_path, monkeypatch):
    """The base model gives `replies` to every task."""
    gateway = SimpleNamespace(url=judge.url.removesuffix("/v1"), api_key="key")
    monkeypatch.setattr(judging, "connect", lambda: contextlib.nullcontext(gateway))

    def job_file(replies, tables):
        choices = [
            {"index": n, "message": {"role": "assistant"} | each, "finish_reason": "stop"}
            for n, each in enumerate(replies)
        ]

        def answer(request):
            if request["model"] == "judge":
                return judge.fair(request)
            return web.json_response({"choices": choices[: request.get("n", 1)]})

        judge.otherwise = answer
        rows = ({"prompt": f"task {n}", "reference": "4"} for n in range(12))
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (file := tmp_path / "taste.toml").write_text(
            f'name = "taste"\nbase_model = "no/model"\ndata = {{ train = "rows.jsonl" }}\n{tables}\n'
            f'[train]\nalgorithm = "judge"\ngroup_size = {len(replies)}\n'
        )
        return file

    return job_file


@pytest.fixture
def fit(monkeypatch):
    async def fit(file):
        started = []
        monkeypatch.setattr(judging, "start_job", lambda file, sets, *rest: started.extend(rest[:2]))
        await asyncio.to_thread(judging.fit, file)
        return started

    return fit


def checked_against_a_grader(judge):
    return (
        f'rewards = [{{ type = "ruler", model = "judge", base_url = "{judge.url}", mode = "listwise" }}, '
        '{ type = "string_check", weight = 0 }]\njudge_check = { against = "string_check" }'
    )


async def test_the_server_accepts_the_job_whatever_its_large_judge_was_checked_on(judge, job_file, fit):
    spec, _ = await fit(job_file([{"content": "4"}, {"content": "5"}], checked_against_a_grader(judge)))
    assert not JobSpec.model_validate(spec.model_dump()).rewards


async def test_the_large_judge_is_checked_on_sampled_replies(judge, job_file):
    file = job_file([{"content": "4"}, {"content": "5"}], checked_against_a_grader(judge))
    [report] = (await asyncio.to_thread(judging._measure, file, None, {}, None)).judges
    assert (report.measurements[0].evidence, report.measurements[0].agreement.mean) == ("reward", 1)


async def test_a_reply_that_never_left_its_reasoning_is_not_the_chosen_one(job_file, fit):
    replies = [{"content": "long " * 20}, {"content": "", "reasoning_content": "Hm"}, {"content": "short"}]
    _, tasks = await fit(job_file(replies, 'rewards = [{ type = "length_penalty" }]'))
    assert {each.chosen[0]["content"] for each in tasks.train} == {"short"}
