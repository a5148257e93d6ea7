import asyncio
import json

import openai
import pytest
from aiohttp import web

from millrace.cli.app import app
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import Form
from millrace_services.http.addresses import listen
from millrace_services.http.upstreams import check_upstreams, find_upstream
from millrace_services.process.settings import Settings
from tests.served_models import HELLO, add_model, sdk_for, streamed, watch_captures


def providers(url, monkeypatch, key):
    monkeypatch.setenv("PROVIDER_KEY", key)
    monkeypatch.setenv("PROVIDER_TEAM", "team-secret")
    tuned = {"reasoning_effort": "low", "extra_body": {"seed": None, "team": "${PROVIDER_TEAM}"}}
    provider = {"base_url": f"{url}/v1", "api_key_env": "PROVIDER_KEY", "models": {"tuned": tuned}}
    return json.dumps({"acme": provider})


async def test_name_goes_upstream_until_a_version_is_promoted(deployment, monkeypatch):
    """The provider is a real gateway: this one, under another name."""
    await deployment.start(
        "inference", "gateway", upstreams=providers(deployment.url, monkeypatch, "root-key")
    )
    await add_model(deployment, capture={})
    captures = watch_captures(monkeypatch)
    monkeypatch.setenv("MILLRACE_URL", deployment.url)
    monkeypatch.setenv("MILLRACE_API_KEY", "root-key")

    def command(*words):
        return asyncio.to_thread(app, ["models", "upstream", *words], standalone_mode=False)

    await command("m", "acme/m@0")
    options = {"model": "m", "messages": HELLO, "max_tokens": 12, "seed": 0}
    async with sdk_for(deployment.url) as sdk:
        whole = await sdk.chat.completions.create(**options)
        joined, chunks = await streamed(sdk, **options)
        reply = {"role": "assistant", "content": whole.choices[0].message.content}
        assert (joined.choices[0].message.content, chunks[-1].usage) == (reply["content"], whole.usage)
        assert (whole.model, joined.model) == ("acme/m@0", "acme/m@0")
        passed_on = [(each.id, each.reply, each.turn) for each in captures if each.version == "acme/m@0"]
        assert passed_on == [(whole.id, reply, None), (joined.id, reply, None)]
        await deployment.http.post("/v1/models/m@0/promote")
        assert (await sdk.chat.completions.create(**options)).model == "m@0"

        await command("loop", "acme/loop")
        with pytest.raises(openai.BadRequestError, match="form a loop"):
            await sdk.chat.completions.create(model="loop", messages=HELLO)
        await command("loop", "--remove")
        with pytest.raises(openai.NotFoundError, match="no version of loop"):
            await sdk.chat.completions.create(model="loop", messages=HELLO)
    for words, cause in [
        (["m", "other/x"], "configured: acme"),
        (["m@1", "acme/x"], "cannot name"),
        (["m"], "either"),
    ]:
        with pytest.raises(BadInput, match=cause):
            await command(*words)


@pytest.fixture
async def provider(deployment, monkeypatch):
    """Notes each request, and answers with the next of `answers`."""

    async def handle(request):
        server.requests.append((request.headers["Authorization"], json.loads(await request.content.read())))
        return server.answers.pop(0)

    server = type("Provider", (), {"requests": [], "answers": []})
    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    listener = listen("127.0.0.1", 0)
    server.url = url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    await web.SockSite(runner, listener).start()
    await deployment.start("gateway", upstreams=providers(url, monkeypatch, "provider-key"))
    await deployment.http.put("/v1/models/m/upstream", json={"upstream": "acme/big"})
    async with sdk_for(deployment.url) as server.sdk:
        yield server
    await runner.cleanup()


def events(*deltas, finish=None):
    choices = [{"index": 0, "delta": each} for each in deltas] + [
        {"index": 0, "delta": {}, "finish_reason": finish}
    ]
    return web.Response(text="".join(f"data: {json.dumps({'choices': [each]})}\r\n\r\n" for each in choices))


async def test_request_is_passed_on_as_sent_and_only_text_is_captured(provider, monkeypatch):
    captures, create = watch_captures(monkeypatch), provider.sdk.chat.completions.create
    answer = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "a cat"}}]}
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    provider.answers += [web.json_response(answer), web.json_response(answer)]
    await create(model="m", messages=picture, logit_bias={"1": 2}, metadata={"a": "b"})
    await create(model="m", messages=HELLO, metadata={"a": "b"}, store=True)
    assert provider.requests == [
        ("Bearer provider-key", {"model": "big", "messages": picture, "logit_bias": {"1": 2}}),
        ("Bearer provider-key", {"model": "big", "messages": HELLO, "metadata": {"a": "b"}, "store": True}),
    ]
    parts = [{"id": "c1", "function": {"name": "go", "arguments": "{"}}, {"function": {"arguments": "}"}}]
    provider.answers.append(
        events(*({"tool_calls": [each | {"index": 0}]} for each in parts), finish="tool_calls")
    )
    chunks = await create(model="m", messages=HELLO, stream=True, reasoning_effort="low")
    assert len([each async for each in chunks]) == 3
    assert [each.form for each in captures] == [None, Form(thinking="low")]
    call = {"id": "c1", "type": "function", "function": {"name": "go", "arguments": "{}"}}
    assert [each.reply for each in captures] == [
        {"role": "assistant", "content": "a cat"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]


async def test_models_settings_and_the_providers_own_fields_pass_through(provider, deployment):
    signed = {"id": "c1", "type": "function", "function": {"name": "go", "arguments": "{}"}}
    signed["extra_content"] = {"google": {"thought_signature": "opaque"}}
    message = {"role": "assistant", "content": "<think>hm</think>", "tool_calls": [signed]}

    def answer():
        return web.json_response({"choices": [{"index": 0, "message": message}]})

    def refusal(text):
        return web.json_response({"error": {"message": text}}, status=400)

    create = provider.sdk.chat.completions.create
    provider.answers.append(refusal("reasoning_content must be a string"))
    with pytest.raises(openai.BadRequestError, match="must be a string"):
        await create(model="m", messages=[*HELLO, {"role": "assistant", "reasoning_content": 5}])
    provider.requests.clear()
    provider.answers += [answer(), refusal("reasoning_content is unsupported"), answer(), answer()]
    thinking = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": True}}
    reply = (await create(model="m", messages=HELLO, extra_body=thinking)).choices[0].message
    for _ in range(2):
        await create(model="m", messages=[*HELLO, reply])
    first, *later = (body for _, body in provider.requests)
    assert first == {"model": "big", "messages": HELLO} | thinking
    assert [each["messages"][1].get("reasoning_content") for each in later] == ["hm", None, None]
    assert later[-1]["messages"][1]["tool_calls"] == [signed]

    await deployment.http.put("/v1/models/t/upstream", json={"upstream": "acme/tuned"})
    provider.answers.append(refusal("there is no team-secret"))
    with pytest.raises(openai.BadRequestError, match=r"there is no \*\*\*"):
        await create(model="t", messages=HELLO, seed=1)
    sent = {"model": "tuned", "messages": HELLO, "reasoning_effort": "low", "team": "team-secret"}
    assert provider.requests[-1][1] == sent
    provider.answers.append(web.json_response({"error": {"message": "team-secret has no credit"}}))
    with pytest.raises(openai.InternalServerError, match=r"\*\*\* has no credit"):
        await create(model="t", messages=HELLO)


async def test_store_false_is_left_out_only_for_a_provider_that_does_not_know_it(provider):
    def answer():
        return web.json_response({"choices": [{"index": 0, "message": {"content": "hi"}}]})

    refusal = web.json_response({"error": {"message": 'Unknown name "store"'}}, status=400)
    provider.answers += [answer(), refusal, answer(), answer()]
    for _ in range(3):
        await provider.sdk.chat.completions.create(model="m", messages=HELLO, store=False)
    assert [body.get("store") for _, body in provider.requests] == [False, False, None, None]


async def test_providers_errors_reach_whoever_can_mend_them(provider):
    async def failure(answer, **options):
        provider.answers.append(answer)
        with pytest.raises(openai.APIStatusError) as raised:
            await provider.sdk.chat.completions.create(model="m", messages=HELLO, **options)
        return raised.value

    def refusal(status, message, **headers):
        return web.json_response(
            {"error": {"message": message, "code": "theirs"}}, status=status, headers=headers
        )

    limited = await failure(refusal(429, "slow down", **{"Retry-After": "7"}), stream=True)
    assert (limited.status_code, limited.code, limited.response.headers["Retry-After"]) == (
        429,
        "theirs",
        "7",
    )
    refused = await failure(refusal(401, "wrong key provider-key"))
    assert (refused.status_code, "provider-key" in refused.message) == (502, False)
    for answer in (web.Response(status=500, text="oops"), web.Response(text="<html>")):
        assert (await failure(answer)).status_code == 502
    assert (await failure(web.Response(text="<html>"), stream=True)).status_code == 502
    provider.answers.append(events({"content": "half"}))
    with pytest.raises(openai.APIError, match="before the reply was whole"):
        async for _ in await provider.sdk.chat.completions.create(model="m", messages=HELLO, stream=True):
            pass


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "write it like"),
        ('{"a": {"url": "x"}}', "a.base_url: Field required"),
        ('{"a": {"base_url": "example.com"}}', "base_url must be"),
        ('{"a/b": {"base_url": "https://example.com"}}', "cannot name a provider"),
        ('{"a": {"base_url": "https://example.com", "api_key_env": "NO_SUCH_VARIABLE"}}', "is not set"),
    ],
)
def test_bad_upstreams_setting_says_what_is_wrong(text, cause):
    with pytest.raises(BadInput, match=cause):
        check_upstreams(Settings(upstreams=text))


def test_model_name_at_the_provider_may_hold_a_slash():
    settings = Settings(upstreams='{"a": {"base_url": "https://example.com/v1/"}}')
    found = find_upstream(settings, "a/org/model")
    assert (found.model, found.url("models")) == ("org/model", "https://example.com/v1/models")
