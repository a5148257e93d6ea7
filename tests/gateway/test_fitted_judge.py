"""Fitting a judge, and training on its scores. The model is tiny."""

import asyncio
import dataclasses
import itertools
import json
import math
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import millrace
from millrace.cli.jobs import judging
from millrace_gateway.control.continuous.feeder import Feeder
from millrace_gateway.control.continuous.held_out import held_out_pairs
from millrace_gateway.control.continuous.picking import held_out_below
from millrace_gateway.records.archive.entries import Deletion, Entry, fingerprint, key_of
from millrace_gateway.records.jobs.fitted_judges import JudgeFollower, judges_of
from millrace_gateway.records.jobs.leased_job import HeldJob
from millrace_judge.reward_model.fitted import FittedScorer
from millrace_judge.scoring_context import ScoringContext
from millrace_learner.algorithms.algorithm import TrainingExample
from millrace_learner.algorithms.judge import ALGORITHM
from millrace_schemas.api.traffic import FeedbackRequest
from millrace_schemas.config.job import JobSpec
from millrace_schemas.config.rewards import FittedReward
from millrace_schemas.config.train import TrainSpec
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import Group, Policy, Task, Ticket, Trajectory
from millrace_schemas.records.job_progress import JudgeVersion
from millrace_schemas.records.stored import ModelRecord
from millrace_services.broker.bus import EVENTS, TASKS
from millrace_services.datasets.preferences import OTHER_PROMPT, in_pairs
from millrace_services.sampling.fitted_judge import score_of
from tests.gateway.conftest import KEY
from tests.gateway.test_feeding import rig  # noqa: F401
from tests.gateway.test_training_ways import train  # noqa: F401
from tests.gateway.traffic_rig import capture, keep, rate, settle
from tests.pipeline import job_record

JUDGE = {"name": "taste", "base_model": "base", "train": {"algorithm": "judge"}}
FITTED = {"rewards": [{"type": "fitted", "model": "taste"}]}


async def test_a_judge_fitted_to_thumbs_takes_over_and_scores_a_job(deployment, train, tmp_path, monkeypatch):  # noqa: F811
    async def get(path):
        return (await deployment.http.get(f"/v1/{path}")).json()

    async def fit(rows, more=""):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (file := tmp_path / "taste.toml").write_text(
            f'name = "taste"\nbase_model = "{deployment.base}"\n{more}\n'
            '[data]\ntrain = "rows.jsonl"\neval = "rows.jsonl"\n'
            '[train]\nalgorithm = "judge"\nsteps = 3\ngroups_per_step = 4\nlearning_rate = 0.02\n'
            'dtype = "float32"\nmax_tokens = 3\ngroup_size = 4\n'
        )
        await asyncio.to_thread(judging.fit, file, detach=True)
        id = list((await deployment.stage.state.models.require("taste")).jobs)[-1]
        await deployment.events(id)
        return await get(f"jobs/{id}")

    for name, value in {"URL": deployment.url, "API_KEY": KEY, "HOME": str(tmp_path / "home")}.items():
        monkeypatch.setenv(f"MILLRACE_{name}", value)
    assert "fit one with" in (await train(FITTED, {}))[0]

    said = [("ok", True), ("no", False), ("no", False)] * 8  # the untrained model prefers "no"
    rows = [{"prompt": f"task {n}", "completion": text, "label": good} for n, (text, good) in enumerate(said)]
    job = await fit(rows)
    assert (job["status"], job["error"]) == ("succeeded", None)
    assert [(each["count"], each["reward"]) for each in job["evals"]] == [(8, 0), (8, 1)]
    assert (await get("models/taste"))["version"] == "taste@3"

    job, _ = await train(FITTED, {"steps": 1})
    assert (job["status"], job["groups"]["trained"]) == ("succeeded", 2)
    assert all(0 < each["parts"]["fitted"] < 0.1 for each in job["evals"])  # nothing like the liked reply
    assert "Scored by taste@3." in json.dumps(await get(f"jobs/{job['id']}/groups"))
    check = job["judge_check"]["judges"][0]
    assert (check["reward"], check["measurements"][0]["unscored"]) == ("fitted", 0)
    await scores_from_a_users_machine(deployment, tmp_path)
    assert "is judged by" in (await deployment.http.delete("/v1/models/taste")).text

    verdicts = (
        'rewards = [{ type = "text_similarity", metric = "fuzzy", reference = "abcdefghijklmnopqrstuvwxyz" }]'
    )
    job = await fit([{"prompt": f"task {n}"} for n in range(5)], verdicts)
    assert (job["status"], job["groups"]["trained"]) == ("succeeded", 12)
    assert (await get("models/taste"))["version"] == "taste@3"  # five pairs cannot show that it is better


async def scores_from_a_users_machine(deployment, folder):
    """While taste@3, which likes "ok", is promoted."""

    def replies(*texts):
        return [[{"role": "assistant", "content": each}] for each in texts]

    async def post(version, **body):
        body = {"messages": [{"role": "user", "content": "task 0"}], "replies": replies("ok")} | body
        return await deployment.http.post(f"/v1/models/{version}/scores", json=body)

    found = (await post("taste", replies=replies("ok", "no", "long " * 20_000))).json()
    good, bad, long = found["scores"]
    assert found["version"] == "taste@3" and good["value"] > bad["value"] > 0
    assert long["value"] is None and "too long for taste@3" in long["error"]
    for answer, cause in (
        (await post("tiny@latest"), "was not trained by"),
        (await post("taste@0"), "was not trained by"),
        (await post("taste", replies=replies("ok") * 129), "at most 128"),
        (await post("taste", replies=[[{"role": "judge"}]]), "a message's role"),
        (await post("taste", replies=replies("ok") * 2, messages=[{"role": "user"}] * 9999), "too many"),
    ):
        assert answer.status_code == 400 and cause in answer.text
    assert "no reply to score" in (await post("taste", messages=[])).json()["scores"][0]["error"]

    async with millrace.connect(deployment.url, KEY) as session:
        trajectories = [Trajectory(messages=each) for each in replies("ok", "no", "ok")]
        task = Task(messages=[{"role": "user", "content": "task 0"}])
        group = await session.fitted(
            Group(ticket=Ticket("", 0), task=task, trajectories=trajectories), "taste"
        )
    expected = [each["value"] for each in (good, bad, good)]
    assert [each.reward for each in group.trajectories] == pytest.approx(expected, rel=1e-3)
    assert group.judge_usage.calls == 2

    (file := folder / "use.toml").write_text(
        f'name = "use"\nbase_model = "{deployment.base}"\n'
        'rewards = [{ type = "fitted", model = "taste" }]\n[data]\ntrain = "prompts.jsonl"\n'
    )
    (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "task {n}"}}\n' for n in range(4)))
    pairs = [{"prompt": f"task {n}", "chosen": "ok", "rejected": "no"} for n in range(8)]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    check = await asyncio.to_thread(
        judging._measure, file, None, {"pairs": str(folder / "pairs.jsonl")}, None
    )
    assert check.judges[0].measurements[0].agreement.mean == 1


@pytest.mark.parametrize(("pinned", "expected"), [(None, [1, 1, 1, 1]), ("taste@0", [1, 0, 2, 0])])
async def test_only_a_runners_training_groups_follow_a_promotion(pinned, expected):
    async def pin(job, name, values):
        return [pinned]  # as the job's first runner chose

    async def answer(request):
        name = request.match_info["name"]
        found = {"version": name if "@" in name else promoted, "calls": 1, "prompt_tokens": 1}
        return web.json_response(found | {"scores": [{"value": 0.5}]})

    app, used = web.Application(), []
    app.add_routes([web.get("/v1/models/{name}", answer), web.post("/v1/models/{name}/scores", answer)])
    async with TestServer(app) as gateway:
        scoring = ScoringContext.on_client(str(gateway.make_url("")), KEY)
        reward = FittedReward(type="fitted", model="taste")
        scorer = FittedScorer(reward, dataclasses.replace(scoring, pin=pin) if pinned else scoring)
        for promoted, step in itertools.product(("taste@1", "taste@2"), (None, 0)):  # noqa: B007
            group = Group(ticket=Ticket("job", 0, step), task=Task(messages=[]))
            used += [each.reason for each in await scorer.score(group, [Trajectory(messages=[])])]
        await scorer.close()
    assert used == [f"Scored by taste@{number}." for number in expected]


def test_the_slopes_are_those_of_the_binary_cross_entropy():
    examples = [
        TrainingExample([1] * 5, [0.0] * 2, 1.0, 1, 0),
        TrainingExample([1] * 5, [0.0] * 3, -1.0, 1, 1),
    ]

    def compare(sums):
        return ALGORITHM.compare(examples, lambda _: sums, TrainSpec(algorithm="judge"))

    sums = {0: 2 * math.log(0.5), 1: 3 * math.log(0.2)}
    slopes, metrics = compare(sums)
    assert metrics["loss"] == pytest.approx(-(math.log(0.5) + math.log(0.8)) / 2)
    for number in sums:
        moved = compare(sums | {number: sums[number] + 1e-6})[1]["loss"]
        assert slopes[number] == pytest.approx((metrics["loss"] - moved) / 1e-6, rel=1e-4)
    assert math.isfinite(compare({0: 0.0, 1: 0.0})[1]["loss"])


def test_padding_does_not_hide_a_token_that_the_judge_rules_out():
    assert score_of([math.log(0.5)] * 2) == pytest.approx(0.5)
    assert score_of([-16.0] + [0.0] * 500) == score_of([-16.0] + [0.0] * 7) < 0.2


async def test_a_job_follows_promotions_in_training_and_keeps_one_version_for_evaluations(stage):
    fitting, job = job_record("base"), job_record("base")
    fitting.id, fitting.name, fitting.spec = "job-fit", "taste", JUDGE
    fitting.versions |= {step: Policy("base", f"adapter-{step}") for step in (1, 2)}
    first = JudgeVersion("taste@1", fitting.versions[1])
    job.judges, job.held_out_judges = {"taste": first}, {"taste": first}
    for each in (fitting, job):
        await stage.state.jobs.put(each.id, each)
    follower = JudgeFollower(held := HeldJob(stage, job))
    for promotions, used in (([1, 2], 2), ([1, 2, 0], 2), ([1, 2, 0], 2), ([1], 1)):
        await stage.state.models.put(
            "taste", ModelRecord(name="taste", jobs={"job-fit": 0}, promotions=promotions)
        )
        await follower.follow()
        assert held.job.judges["taste"] == JudgeVersion(f"taste@{used}", fitting.versions[used])
        assert held.job.held_out_judges == {"taste": first}
    [warning] = [
        event.message async for _, event in stage.bus.read(EVENTS, job.id) if event.kind == "warning"
    ]
    assert "taste@0 was not trained" in warning


async def test_a_judge_and_a_model_that_answers_calls_never_share_a_name(stage):
    fitting, chatting = job_record("base"), job_record("base")
    fitting.id, fitting.spec = "job-fit", JUDGE
    for each in (fitting, chatting):
        await stage.state.jobs.put(each.id, each)
    judge, policy = (
        JobSpec.model_validate(JUDGE | {"data": {"train": "t"}} | each) for each in ({}, {"train": {}})
    )
    for fields, refused, allowed in (
        ({"jobs": {chatting.id: 0}}, judge, policy),
        ({"upstream": "big/model"}, judge, policy),
        ({"jobs": {fitting.id: 0}}, policy, judge),
    ):
        await stage.state.models.put("taste", ModelRecord(name="taste", **fields))
        with pytest.raises(BadInput, match="choose another name"):
            await judges_of(stage, refused)
        assert await judges_of(stage, allowed) == {}


@pytest.mark.parametrize("finish", ["stop", "length"])
async def test_a_trial_gets_its_pairs_however_rare_bad_ratings_are_or_if_those_replies_were_cut_off(
    rig,  # noqa: F811
    finish,
):
    tables = {"traffic": {"model": "m", "held_out": 0.5}, "promotion": {"min_tasks": 6, "max_tasks": 5}}
    calls = (capture(str(n), time=time.time() - 1000 + n) for n in itertools.count())
    calls = list(itertools.islice((c for c in calls if fingerprint(c.messages) < held_out_below(0.5)), 36))
    for each in calls[:6]:
        each.finish = finish
    await keep(rig.traffic, *calls)
    for place, each in enumerate(calls):  # the newest 30 are all good
        await rig.traffic.feedback.accept(FeedbackRequest(completion_id=each.id, reward=float(place >= 6)))
    await settle(rig.traffic)
    pairs = await held_out_pairs(rig.traffic, JobSpec.model_validate(JUDGE | tables))
    newest_good, bad = calls[:-7:-1], calls[5::-1]
    assert [each.origin for each in pairs] == [
        f"{a.id} and {b.id}" for a, b in zip(newest_good, bad, strict=True)
    ]


async def test_neither_prompt_of_a_held_out_pair_is_trained_on(rig):  # noqa: F811
    await rig.start()
    spec = JobSpec.model_validate(
        JUDGE | {"traffic": {"model": "app", "held_out": 1e-6, "replies_per_step": 2}}
    )
    await rig.held.change(lambda job: setattr(job, "spec", spec.model_dump()))
    await rig.restart()
    calls = [capture(id, model="app") for id in ("a", "b", "good", "bad")]
    good, bad = calls[2:]
    halves = [
        Task(messages=good.messages, chosen=[good.reply]),
        Task(messages=bad.messages, rejected=[bad.reply]),
    ]
    rig.feeder = Feeder(rig.held, rig.traffic, in_pairs(halves))
    await keep(rig.traffic, *calls)
    for each in calls:
        await rate(rig.traffic, completion_id=each.id, reward=1)
    assert sorted(await rig.trained()) == ["a", "b"]


async def test_a_judge_is_refitted_from_another_models_feedback_which_can_be_deleted(rig):  # noqa: F811
    await rig.start()
    spec = JobSpec.model_validate(
        JUDGE | {"traffic": {"model": "app", "held_out": 0.5, "replies_per_step": 2, "max_user_share": 1.0}}
    )
    await rig.held.change(lambda job: setattr(job, "spec", spec.model_dump()))
    await rig.restart()
    await keep(rig.traffic, *(capture(str(n), model="app", version="app@1", user="jo") for n in range(16)))
    for n in range(16):
        await rate(rig.traffic, completion_id=str(n), reward=n % 2)
    pairs = await held_out_pairs(rig.traffic, spec)
    held_out = [pair.origin.split(" and ") for pair in pairs]
    assert pairs and all((int(good) % 2, int(bad) % 2) == (1, 0) for good, bad in held_out)
    assert pairs[0].fields[OTHER_PROMPT]["messages"][0]["content"] == f"prompt {held_out[0][1]}"

    work = await rig.feeder.work({each.index for each in await rig.feeder.issue()})
    assert len(work) == 2
    for each in work:
        assert bool(each.task.chosen) == int(each.task.origin) % 2
        assert not any(each.task.origin in pair for pair in held_out)
        await rig.stage.bus.send(TASKS, each.ticket, each)
    await rig.traffic.intake.send([Entry(Deletion(time.time(), key_of("user", "jo")))], store_first=True)
    await settle(rig.traffic)
    assert not await rig.stage.bus.queued(TASKS, rig.id)


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"traffic": {}}, "name the model"),
        ({"traffic": {"model": "app"}, "train": {}}, "another model's calls"),
        ({"traffic": {"model": "app"}, "rewards": [{"type": "ruler"}]}, "remove rewards"),
        ({"promotion": {"canary": {}}}, "answers no calls"),
    ],
)
def test_settings_that_a_judge_would_ignore_are_refused(tables, cause):
    with pytest.raises(ValueError, match=cause):
        JobSpec.model_validate(JUDGE | {"data": {"train": "t"}} | tables)
