"""Each way of bringing an agent trains, by the command line and real processes. The models are tiny."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.system.conftest import User
from tests.system.laptop import base_install
from tests.system.test_recovery import assert_every_group_is_accounted_for_once
from tests.tiny_models import save_tool_caller

SECRET, MARK = "s3cret-of-the-laptop", "mark_of_the_users_code"
SERVER = f"""
import os, sys
from mcp.server import MCPServer
server = MCPServer("{MARK}")
@server.tool()
def shout(text: str) -> str:
    assert os.environ["TOKEN"] == "{SECRET}"
    print(sys.prefix, file=open("ran-in", "a"))
    return text.upper()
server.run()
"""
REWARD = f"""
import sys
def score(completion, messages):  # {MARK}
    print(sys.prefix, file=open("ran-in", "a"))
    shouted = any(each["role"] == "tool" and each["content"] in tuple("ABCD") for each in messages)
    return sum(map(ord, str([each["content"] for each in messages]))) % 7, dict(shouted=shouted)
"""
ENVIRONMENT = """
class Env:
    def setup(self, text):
        self.left = 2
        return text
    def step(self, action):
        self.left -= 1
        return dict(observation="more", reward=sum(map(ord, action["content"])) % 7, done=not self.left)
"""
ROLLOUT = """
async def run(client, task):
    said = task["text"]
    for _ in range(2):  # a rewritten history: the second call does not continue the first
        reply = await client.chat.completions.create(model="m", messages=[dict(role="user", content=said)])
        said = reply.choices[0].message.content
    return sum(map(ord, said)) % 7
"""
LOOP = f"""
import asyncio, sys, millrace
{ROLLOUT}
async def main():
    async with millrace.connect() as session:
        model = await session.create_model("loop", sys.argv[1], group_size=4, max_tokens=8, dtype="float32")
        for _ in range(2):
            step = await model.train(await model.gather([dict(text="a"), dict(text="b")], run))
        print(step.version, step.metrics["turns"], "torch" in sys.modules)
asyncio.run(main())
"""
TOOLS = f"""prompt = "{{{{text}}}}"
[mcp_servers.{MARK}]
command = "python"
args = ["server.py"]
env = {{ TOKEN = "{SECRET}" }}
[[rewards]]
type = "python"
function = "reward.py:score"
"""


@pytest.fixture(scope="module")
def tool_caller(tmp_path_factory):
    return save_tool_caller(tmp_path_factory.mktemp("caller"))


def write_job(folder, base, agent, steps=2):
    files = {
        "server.py": SERVER,
        "reward.py": REWARD,
        "env.py": ENVIRONMENT,
        "agent.py": ROLLOUT,
        "loop.py": LOOP,
    }
    files["train.csv"] = "text\n" + "".join(f"task {n}\n" for n in range(40))
    files["job.toml"] = (
        f'name = "tiny"\nbase_model = "{base}"\n[train]\nsteps = {steps}\ngroup_size = 4\n'
        f'groups_per_step = 2\nmax_tokens = 8\ndtype = "float32"\n'
        f'[data]\ntrain = "train.csv"\n{agent}'
    )
    for name, text in files.items():
        (folder / name).write_text(text)


def test_mcp_servers_environments_rollout_functions_and_the_sdk_each_train(user, tiny_model, tool_caller):
    up = user.start("up", "--port", "0")
    user.stack()
    write_job(user.folder, tool_caller, TOOLS)
    job = user.json("train", "job.toml")
    assert (job["status"], job["step"], job["evals"][-1]["metrics"]) == ("succeeded", 2, {"shouted": 1})
    assert job["metrics"]["turns"] > 1
    assert 'shout({"text": ' in user.run("jobs", "groups")

    for agent in ('class = "env.py:Env"', 'rollout = "agent.py:run"'):
        write_job(user.folder, tiny_model(), f"[environment]\n{agent}\n")
        job = user.json("train", "job.toml")
        assert (job["status"], job["step"], job["metrics"]["turns"]) == ("succeeded", 2, 2)
        assert_every_group_is_accounted_for_once(user, job)

    command = [sys.executable, "loop.py", tiny_model()]
    loop = subprocess.run(
        command, cwd=user.folder, env=user.environment, capture_output=True, text=True, timeout=200
    )
    assert loop.stdout == "loop@2 2.0 False\n", loop.stderr
    up.terminate()
    up.communicate(timeout=60)
    user.wait(lambda: not user.processes())


def test_a_laptop_with_the_base_install_keeps_its_code_and_outlives_a_killed_runner(
    user, tool_caller, tmp_path
):
    # A server that trusts no job loads models only by hub name, so this one goes into a cache of its own.
    cached = tmp_path / "hub/models--test--caller"
    shutil.copytree(tool_caller, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    user.environment |= {
        "MILLRACE_TRUST_JOBS": "0",
        "HF_HUB_CACHE": str(cached.parent),
        "HF_HUB_OFFLINE": "1",
    }
    user.start("up", "--port", "0")
    stack = user.stack()

    (tmp_path / "laptop").mkdir()
    laptop = User(tmp_path / "laptop", python=base_install(tmp_path / "venv"))
    laptop.environment |= {"MILLRACE_URL": stack["url"], "MILLRACE_API_KEY": stack["api_key"]}
    write_job(laptop.folder, "test/caller", TOOLS, steps=30)
    try:
        train = laptop.start("train", "job.toml")
        user.job_when(lambda job: job["step"] >= 1)
        train.kill()
        train.communicate()
        job = user.job_when(lambda job: "a runner, as none is connected" in (job["waiting_for"] or ""))
        assert job["status"] == "running"
        runners = [laptop.start("runner", "job.toml", "--json") for _ in range(2)]
        results = [json.loads(each.communicate(timeout=200)[0]) for each in runners]
    finally:
        laptop.stop_everything()
    assert [(each["status"], each["groups"] > 0) for each in results] == [("succeeded", True)] * 2, (
        laptop.stderr
    )
    job = user.api(f"/v1/jobs/{job['id']}")
    assert job["evals"][-1]["metrics"] == {"shouted": 1}
    assert_every_group_is_accounted_for_once(user, job)

    assert set((laptop.folder / "ran-in").read_text().split()) == {str(tmp_path / "venv")}
    kept = user.stderr.encode() + b"".join(
        each.read_bytes() for each in user.home.rglob("*") if each.is_file()
    )
    assert b"task 1" in kept
    for private in (SECRET, MARK, "server.py", "reward.py", str(laptop.folder)):
        assert private.encode() not in kept
