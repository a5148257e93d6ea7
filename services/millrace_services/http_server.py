"""Serving a FastAPI app from a stage, with errors in OpenAI's shape."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from millrace_schemas.chat_answers import error_body
from millrace_schemas.errors import BadInput, Conflict, MillraceError, NotFound, Unavailable
from millrace_schemas.replies import ContextFull
from millrace_services.stage import Stage
from millrace_services.waiting import first_of

T = TypeVar("T")

STATUS_OF = ((NotFound, 404), (Conflict, 409), (BadInput, 400), (Unavailable, 503))
CODE_OF = {401: "invalid_api_key", 404: "not_found", 409: "conflict", 503: "unavailable"}


def error_response(status: int, message: str, param: str | None = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, CODE_OF.get(status), param), status)


def answer_errors_as_openai(app: FastAPI) -> None:
    @app.exception_handler(MillraceError)
    async def ours(_: Request, error: MillraceError) -> JSONResponse:
        return error_response(
            next((code for kind, code in STATUS_OF if isinstance(error, kind)), 500), str(error)
        )

    @app.exception_handler(ContextFull)
    async def too_long(_: Request, error: ContextFull) -> JSONResponse:
        return JSONResponse(error_body(400, str(error), "context_length_exceeded"), 400)

    @app.exception_handler(HTTPException)
    async def http(_: Request, error: HTTPException) -> JSONResponse:
        return error_response(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:])) or "body"
        cause = "this parameter is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        return error_response(400, f"{param}: {cause.removeprefix('Value error, ')}", param)

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> JSONResponse:
        return error_response(500, f"unexpected {type(error).__name__}; the server's log has the details")


def bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Stops the work when its caller hangs up. The request's body must have been read."""
    task = asyncio.create_task(work)
    hang_up = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HTTPException(499, "the caller hung up")
        return task.result()
    finally:
        task.cancel()
        hang_up.cancel()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the stage owns the signals


async def serve_http(stage: Stage, app: FastAPI, listener: socket.socket) -> None:
    """Serves until the stage stops, then lets open requests finish."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=max(1, int(stage.settings.drain_seconds)),
    )
    server = _Server(config)

    async def exit_on_stop() -> None:
        await stage.stopping.wait()
        server.should_exit = True
        await asyncio.Event().wait()

    await first_of(server.serve([listener]), exit_on_stop())
