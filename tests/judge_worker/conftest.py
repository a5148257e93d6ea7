import inspect
import json
import math
import re
import textwrap

import pytest
from aiohttp import web

from millrace_judge.panel import Panel
from millrace_judge.venue import Venue
from millrace_schemas.reward_spec import PythonReward, RulerReward


@pytest.fixture
async def panel(stage):
    panels = []

    def panel(*rewards, stage=stage):
        panels.append(Panel(rewards, Venue.on_server(stage)))
        return panels[-1]

    yield panel
    for each in panels:
        await each.close()


@pytest.fixture
def python_reward(tmp_path):
    def python_reward(source, file="reward.py", **options):
        (tmp_path / file).write_text(textwrap.dedent(source).lstrip())
        return PythonReward(type="python", function=f"{tmp_path / file}:score", **options)

    return python_reward


class ScriptedJudge:
    """An endpoint that plays `script`, a reply a request, then `otherwise`: by default, "4" is right."""

    def __init__(self):
        self.script, self.requests, self.headers = [], [], []
        self.otherwise = self.fair

    def reward(self, **options):
        return RulerReward(type="ruler", model="judge", base_url=self.url, **options)

    def prompt(self, number=-1):
        return "\n".join(message["content"] for message in self.requests[number]["messages"])

    @staticmethod
    def attempts(request):
        found = re.findall(r"^Attempt (\d+)\nAssistant: (.*)$", request["messages"][-1]["content"], re.M)
        return {number: json.loads(text) for number, text in found}

    def fair(self, request):
        if request.get("logprobs"):
            yes = 0.8 if '"4"' in request["messages"][-1]["content"] else 0.1
            top = [{"token": "Yes", "logprob": math.log(yes)}, {"token": "No", "logprob": math.log(1 - yes)}]
            return {"message": {"content": "Yes"}, "logprobs": {"content": [{"top_logprobs": top}]}}
        attempts = self.attempts(request).items()
        return json.dumps(
            {key: {"reason": f"said {text[:9]}", "score": int(text == "4")} for key, text in attempts}
        )

    async def answer(self, request):
        self.headers.append(request.headers)
        self.requests.append(body := await request.json())
        reply = self.script.pop(0) if self.script else self.otherwise
        reply = reply(body) if callable(reply) else reply
        reply = await reply if inspect.iscoroutine(reply) else reply
        if isinstance(reply, web.Response):
            return reply
        choice = reply if isinstance(reply, dict) else {"message": {"content": reply}}
        return web.json_response(
            {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}
        )


@pytest.fixture
async def judge():
    judge, app = ScriptedJudge(), web.Application()
    app.router.add_post("/v1/chat/completions", judge.answer)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    judge.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    yield judge
    await runner.cleanup()
