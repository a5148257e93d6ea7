import asyncio
import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from aiohttp import web

from millrace.cli.models import comparing
from millrace.cli.shared.output import as_json
from millrace.comparison.candidates import ComparedModel, Price, parse_candidates
from millrace.comparison.measuring import choose_tasks
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import Task
from millrace_services.http.addresses import listen
from millrace_services.sampling import endpoint_sampler
from tests.gateway.conftest import KEY, deployment  # noqa: F401
from tests.pipeline import REWARD

MCP_SERVER = Path(__file__).parents[2] / "rollout_worker" / "mcp_old_server.py"
ECHO = """
[data]
train = "rows.csv"
eval = "rows.csv"
prompt = "{{n}}"
reference = "{{n}}"
[[rewards]]
type = "string_check"
"""
MIX = f"""
[[environments]]
name = "tools"
weight = 3
data = {{ train = "rows.csv", eval = "rows.csv", prompt = "{{{{n}}}}", reference = "read in here" }}
rewards = [{{ type = "string_check" }}]
mcp_servers.old = {{ command = "python", args = ["{MCP_SERVER}", "read"], env = {{ PLACE = "here" }} }}

[[environments]]
name = "function"
rollout = "code.py:run"
data = {{ train = "rows.csv", eval = "rows.csv", prompt = "{{{{n}}}}" }}
"""
ROLLOUT = """
async def run(client, task):
    for _ in range(2):
        await client.chat.completions.create(model="any", messages=task.messages)
    return 0.0
"""


@pytest.fixture
def job(tmp_path):
    def write(tables, code="", rows=20):
        (tmp_path / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(rows)))
        (tmp_path / "code.py").write_text(code)
        head = 'name = "m"\nbase_model = "no/model"\ntrain.max_tokens = 8\n'
        (tmp_path / "job.toml").write_text(head + tables)
        return tmp_path / "job.toml"

    return write


@pytest.fixture
def evaluate(capsys):
    async def run(*arguments, text=False, **options):
        capsys.readouterr()
        as_json.set(not text)
        await asyncio.to_thread(comparing.eval_command, *arguments, **options)
        printed = capsys.readouterr().out
        return printed if text else json.loads(printed)["models"]

    return run


class Endpoint:
    """Speaks OpenAI's protocol for models whose answers, and so whose scores, are known."""

    def __init__(self):
        self.requests = []

    async def answer(self, request):
        body = await request.json()
        self.requests.append(body)
        model, last = body["model"], body["messages"][-1]
        number = int(last["content"]) if last["content"].isdigit() else None
        if model == "locked" and request.headers.get("Authorization") != "Bearer open-sesame":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        if number is not None and (model == "down" or (model == "flaky" and number < 2)):
            return web.json_response({"error": {"message": "overloaded"}}, status=503)
        message = {"content": "no idea" if model == "half" and (number or 0) % 2 else last["content"]}
        if body.get("tools") and last["role"] == "user":
            call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
            message = {"content": None, "tool_calls": [call]}
        usage = None if model == "flaky" else {"prompt_tokens": 100, "completion_tokens": 10}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})

    def __call__(self, model, *options):
        return ",".join([model, f"base_url={self.url}", *options])


@pytest.fixture
async def endpoint(monkeypatch):
    monkeypatch.setattr(comparing, "connect", lambda: pytest.fail("endpoints need no gateway"))
    monkeypatch.setattr(endpoint_sampler, "RETRIES", 0)
    endpoint, app, listener = Endpoint(), web.Application(), listen("127.0.0.1", 0)
    app.router.add_post("/v1/chat/completions", endpoint.answer)
    server = web.AppRunner(app)
    await server.setup()
    await web.SockSite(server, listener).start()
    endpoint.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    yield endpoint
    await server.cleanup()


async def test_quality_difference_and_cost_side_by_side(job, endpoint, evaluate, monkeypatch):
    monkeypatch.setenv("THE_KEY", "open-sesame")
    models = [
        endpoint("half"),
        endpoint("locked", "api_key_env=THE_KEY", "price=2/10"),
        endpoint("flaky", "price=1"),
    ]
    half, locked, flaky = await evaluate(job(ECHO), models, max_tokens=99)
    assert (half["quality"]["mean"], half["difference"], half["cost_per_1000_tasks"]) == (0.5, None, None)
    assert (locked["quality"]["mean"], locked["difference"]["mean"]) == (1, 0.5)
    assert locked["cost_per_1000_tasks"] == pytest.approx(0.3)
    assert 0 < locked["median_seconds"] <= locked["p95_seconds"]
    assert (flaky["quality"]["mean"], flaky["difference"]["count"], flaky["unscored"]) == (1, 20, 2)
    assert flaky["cost_per_1000_tasks"] is None
    assert {(each["temperature"], each["max_tokens"]) for each in endpoint.requests} == {(0, 99)}

    text = " ".join((await evaluate(job(ECHO), models, text=True)).split())
    assert "quality 0.500 [0.299, 0.701] 1.000 [0.839, 1.000] 1.000 [0.824, 1.000]" in text
    assert "against half - +0.500 [+0.228, +0.681]" in text
    assert "cost of 1,000 tasks - 0.3000 -" in text
    assert "flaky, 2 unscored: flaky at" in text and "overloaded" in text


async def test_held_out_tasks_are_kept_out_of_a_gateways_traffic(job, endpoint, evaluate, monkeypatch):
    gateway = SimpleNamespace(url=endpoint.url.removesuffix("/v1"), api_key="key", get=lambda path: {})
    monkeypatch.setattr(comparing, "connect", lambda: contextlib.nullcontext(gateway))
    await evaluate(job(ECHO, rows=2), ["some/base", endpoint("outside")])
    sent = {(each["model"], each.get("store")) for each in endpoint.requests}
    assert sent == {("some/base", False), ("outside", None)}


async def test_a_wrong_key_stops_it_before_any_task_runs(job, endpoint, evaluate):
    with pytest.raises(BadInput, match=r"locked at .* answered 401"):
        await evaluate(job(ECHO), [endpoint("half"), endpoint("locked")])
    assert len(endpoint.requests) == 2


async def test_an_endpoint_that_goes_down_is_given_up_and_the_others_reported(
    job, endpoint, evaluate, capsys
):
    with pytest.raises(typer.Exit) as raised:
        await evaluate(job(ECHO, rows=60), [endpoint("down"), endpoint("half")])
    down, half = json.loads(capsys.readouterr().out)["models"]
    assert (raised.value.exit_code, down["quality"], down["unscored"]) == (1, None, 60)
    assert (half["quality"]["mean"], half["difference"]) == (0.5, None)
    assert sum(each["model"] == "down" for each in endpoint.requests) < 20


async def test_agents_count_every_call_and_environments_count_by_weight(job, endpoint, evaluate):
    [found] = await evaluate(job(MIX, ROLLOUT), [endpoint("echo")], limit=6)
    assert {name: (each["mean"], each["count"]) for name, each in found["environments"].items()} == {
        "tools": (1, 3),
        "function": (0, 3),
    }
    assert found["quality"]["mean"] == 0.75
    assert found["parts"]["tools/string_check"] == 1
    assert (found["prompt_tokens_per_task"], found["completion_tokens_per_task"]) == (200, 20)


async def test_versions_and_base_models_through_a_real_gateway(job, deployment, evaluate, monkeypatch):  # noqa: F811
    await deployment.start()
    await deployment.train(train={"steps": 1, "warmup": 0})
    monkeypatch.setenv("MILLRACE_URL", deployment.url)
    monkeypatch.setenv("MILLRACE_API_KEY", KEY)
    judge = f'[[rewards]]\ntype = "ruler"\nweight = 0\nmodel = "{deployment.base}"\n'
    file = job(ECHO.replace('"string_check"', '"python"\nfunction = "code.py:score"') + judge, REWARD, rows=3)
    outside = f"tiny@0,base_url={deployment.url}/v1,api_key_env=MILLRACE_API_KEY"
    base, same, latest = await evaluate(
        file, [f"{deployment.base},label=base", outside, "tiny@latest,price=1"]
    )

    replies = [[each["completion"] for each in model["attempts"]] for model in (base, same)]
    assert replies[0] == replies[1] and any(replies[0])
    assert same["difference"]["mean"] == 0
    assert (latest["model"], latest["quality"]["count"]) == ("tiny@1", 3)
    assert latest["judge_usage"]["calls"] >= 3
    tokens = latest["prompt_tokens_per_task"] + latest["completion_tokens_per_task"]
    assert latest["cost_per_1000_tasks"] == pytest.approx(tokens / 1000)
    with pytest.raises(BadInput, match="write gpt-9,base_url=URL"):
        await evaluate(job(ECHO), ["gpt-9"])


def test_a_limit_samples_the_whole_file_the_same_way_each_time():
    tasks = [
        Task(messages=[], fields={"n": n}, environment="rare" if n == 50 else "usual") for n in range(100)
    ]
    chosen = [task.fields["n"] for task in choose_tasks(tasks, 10)]
    assert len(chosen) == 10 and 50 in chosen and max(chosen) > 50
    assert choose_tasks(tasks, 10) == choose_tasks(tasks, 10)
    assert choose_tasks(tasks, None) == choose_tasks(tasks, 500) == tasks


def test_a_model_takes_options_after_commas():
    assert parse_candidates(["llama3:8b, base_url=https://host/v1?a=b, price=0.1/2, label=big"]) == [
        ComparedModel("llama3:8b", "big", "https://host/v1?a=b", None, Price(0.1, 2))
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", "https://host/v1"], "model 2: begin with its name"),
        (["a,key=sk-secret"], "one of base_url, api_key_env, price, label"),
        (["a,base_url=host"], "must start with http"),
        (["a,api_key_env=HOME"], "api_key_env needs base_url"),
        (["a,base_url=http://host,api_key_env=NO_SUCH_KEY"], "NO_SUCH_KEY is not set"),
        (["a,base_url=http://host,api_key_env=sk-secret"], "the variable's name, not the key"),
        (["a,price=1/-2"], "as in price=0.15/0.60"),
        (["a,price=nan"], "as in price=0.15/0.60"),
        (["a,price=1,price=2"], "price is given twice"),
        (["a", "a"], "add ,label=NAME"),
    ],
)
def test_a_badly_written_model_is_refused_with_the_fix(texts, message):
    with pytest.raises(BadInput, match=message) as raised:
        parse_candidates(texts)
    assert "sk-secret" not in str(raised.value)
