"""API keys: the root key from the settings, and named keys that are stored as digests."""

import hashlib
import secrets

from fastapi import APIRouter, Depends, HTTPException, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from millrace_schemas.api import KeyRequest, KeyView, Listing
from millrace_schemas.errors import NotFound, Unavailable
from millrace_schemas.records import ApiKey
from millrace_services.http_server import bearer_token, error_response
from millrace_services.stage import Stage

OPEN_PATHS = ("/healthz", "/readyz")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()  # a key is random, so it needs no slow hash


def _is_root(stage: Stage, key: str) -> bool:
    return bool(key) and secrets.compare_digest(_digest(key), _digest(stage.settings.api_key or ""))


class RequireKey:
    """Middleware, so that a new route is closed by default and no body is read for a stranger."""

    def __init__(self, app: ASGIApp, stage: Stage) -> None:
        self._app, self._stage = app, stage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["path"] not in OPEN_PATHS:
            key = bearer_token(Request(scope)) if scope["type"] == "http" else ""
            try:
                if not (
                    _is_root(self._stage, key) or (key and await self._stage.state.keys.get(_digest(key)))
                ):
                    answer = error_response(401, "send a valid key as `Authorization: Bearer KEY`")
            except Unavailable as error:
                answer = error_response(503, str(error))
        await answer(scope, receive, send)


def key_routes(stage: Stage) -> APIRouter:
    async def root_only(request: Request) -> None:
        if not _is_root(stage, bearer_token(request)):
            raise HTTPException(403, "only the server's own MILLRACE_API_KEY may manage keys")

    router = APIRouter(prefix="/v1/keys", dependencies=[Depends(root_only)])
    keys = stage.state.keys

    @router.post("")
    async def create_key(request: KeyRequest) -> KeyView:
        key = f"mr-{secrets.token_urlsafe(32)}"
        record = ApiKey(id=f"key-{secrets.token_hex(5)}", name=request.name, digest=_digest(key))
        await keys.put(record.digest, record)
        return _view(record, key)

    @router.get("")
    async def list_keys() -> Listing[KeyView]:
        return Listing(
            data=[_view(each) for each in sorted(await keys.all(), key=lambda each: each.created_at)]
        )

    @router.delete("/{id}")
    async def revoke_key(id: str) -> KeyView:
        record = next((each for each in await keys.all() if each.id == id), None)
        if record is None:
            raise NotFound(f'there is no key "{id}"')
        await keys.delete(record.digest)
        return _view(record)

    return router


def _view(record: ApiKey, key: str | None = None) -> KeyView:
    return KeyView(id=record.id, name=record.name, created_at=record.created_at, key=key)
