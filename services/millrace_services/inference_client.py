"""Calls to whichever inference replica is alive, in vLLM's protocol."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import aiohttp
import msgspec

from millrace_schemas.codec import from_msgpack, to_msgpack
from millrace_schemas.completions import Completion, Sampling
from millrace_schemas.errors import BadInput, MillraceError, Unavailable, describe
from millrace_schemas.messages import LoadReply, LoadRequest, Policy
from millrace_schemas.records import Presence
from millrace_schemas.replies import ContextFull
from millrace_services.bus import BROKER_AWAY
from millrace_services.stage import Stage

T = TypeVar("T")

REPLICA_LIST_SECONDS = 2
LOAD_POLL_SECONDS = 2
LOAD_SECONDS = 3600
COMPLETION_SECONDS = 3600
REMEMBERED_POLICIES = 256


def load_subject(replica: str) -> str:
    return f"millrace.load.{replica}"


class LoadFailed(MillraceError):
    """The replica cannot load these weights."""


class _TryAgain(Exception):
    pass


class InferenceClient:
    """Has a replica load the policy if need be, and moves to another when one dies.

    Raises Unavailable once no replica has answered for `patience` seconds.
    """

    def __init__(self, stage: Stage, patience: float = 600) -> None:
        self._stage = stage
        self._patience = patience
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=COMPLETION_SECONDS, sock_connect=5),
        )
        self._replicas: list[Presence] = []
        self._listed_at = 0.0
        self._listing = asyncio.Lock()
        self._failed_at: dict[str, float] = {}
        self._contexts: dict[tuple[str, Policy], int] = {}

    async def close(self) -> None:
        await self._http.close()

    async def context_tokens(self, policy: Policy) -> int:
        """How many tokens the prompt and the reply may have together."""
        return await self._on_a_replica("", lambda replica: self._load(replica, policy))

    async def complete(
        self, policy: Policy, prompt_ids: list[int], sampling: Sampling, affinity: str = ""
    ) -> Completion:
        """Samples replies, shortening `max_tokens` to fit. Equal `affinity` picks the same replica."""

        async def attempt(replica: Presence) -> Completion:
            context = await self._load(replica, policy)
            room = context - len(prompt_ids)
            if room < 1:
                raise ContextFull(f"the prompt has {len(prompt_ids)} tokens, and the context holds {context}")
            body = msgspec.to_builtins(sampling) | {
                "model": policy.served_name,
                "prompt": prompt_ids,
                "max_tokens": min(sampling.max_tokens, room),
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            }
            return await self._post(replica, policy, body)

        return await self._on_a_replica(affinity, attempt)

    async def _on_a_replica(self, affinity: str, attempt: Callable[[Presence], Awaitable[T]]) -> T:
        deadline = None
        while True:
            cause = "none is running"
            if replica := await self._pick(affinity):
                try:
                    return await attempt(replica)
                except (aiohttp.ClientError, _TryAgain, *BROKER_AWAY) as error:
                    self._failed_at[replica.id] = time.monotonic()
                    cause = describe(error)
            deadline = deadline or time.monotonic() + self._patience
            if time.monotonic() > deadline:
                raise Unavailable(f"no inference replica answered in {self._patience:.0f} s: {cause}")
            await asyncio.sleep(0.1)

    async def _pick(self, affinity: str) -> Presence | None:
        async with self._listing:
            if time.monotonic() - self._listed_at > (REPLICA_LIST_SECONDS if self._replicas else 0.1):
                present = await self._stage.state.presence.all()
                self._replicas = [each for each in present if each.stage == "inference" and each.endpoint]
                self._failed_at = {each.id: self._failed_at.get(each.id, 0) for each in self._replicas}
                self._listed_at = time.monotonic()

        def preference(replica: Presence) -> tuple[float, bytes]:
            forgiven = time.monotonic() - self._stage.settings.lease_seconds
            failed_at = self._failed_at.get(replica.id, 0)
            rank = hashlib.sha256(f"{affinity}/{replica.id}".encode()).digest()
            return (failed_at if failed_at > forgiven else 0, rank)

        return min(self._replicas, key=preference, default=None)

    async def _load(self, replica: Presence, policy: Policy) -> int:
        deadline = time.monotonic() + LOAD_SECONDS
        request = to_msgpack(LoadRequest(policy=policy))
        while (replica.id, policy) not in self._contexts:
            answer = await self._stage.bus.client.request(
                load_subject(replica.id), request, timeout=LOAD_POLL_SECONDS + 10
            )
            reply = from_msgpack(answer.data, LoadReply)
            if reply.error:
                raise LoadFailed(f"cannot load {policy.served_name}: {reply.error}")
            if reply.context_tokens:
                if len(self._contexts) >= REMEMBERED_POLICIES:
                    self._contexts.clear()
                self._contexts[replica.id, policy] = reply.context_tokens
            elif time.monotonic() > deadline:
                raise Unavailable(f"{policy.served_name} did not load in {LOAD_SECONDS} s")
        return self._contexts[replica.id, policy]

    async def _post(self, replica: Presence, policy: Policy, body: dict[str, Any]) -> Completion:
        assert replica.endpoint
        headers = {"Authorization": f"Bearer {replica.endpoint.api_key}", "Content-Type": "application/json"}
        url = f"{replica.endpoint.url}/v1/completions"
        async with self._http.post(url, data=msgspec.json.encode(body), headers=headers) as response:
            content = await response.read()
        if response.status == 200:
            return msgspec.json.decode(content, type=Completion)
        if response.status in (401, 404):
            self._contexts.pop((replica.id, policy), None)
            raise _TryAgain(f"the replica no longer serves {policy.served_name}")
        try:
            message = msgspec.json.decode(content)["error"]["message"]
        except (msgspec.DecodeError, KeyError, TypeError):
            message = content[:500].decode(errors="replace")
        raise BadInput(message) if response.status == 400 else MillraceError(f"inference failed: {message}")
