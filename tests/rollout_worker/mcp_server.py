"""A real MCP server with well-behaved and faulty tools: on stdio, or with `http` on a port that it prints."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp import MCPError, types
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

server = MCPServer("test", log_level="CRITICAL")


class Address(BaseModel):
    city: str


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def ship(to: Address) -> str:
    return to.city


@server.tool()
def search(query: str, inbox: str, limit: int | None = None) -> str:
    return repr((query, inbox, limit))


@server.tool()
def variable(name: str) -> str:
    return os.environ[name]


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def blocks() -> types.CallToolResult:
    note = types.TextResourceContents(uri="note://1", text="a note")
    return types.CallToolResult(
        content=[
            types.TextContent(text="first"),
            types.ImageContent(data="AAAA", mime_type="image/png"),
            types.EmbeddedResource(resource=note),
            types.TextContent(text="last"),
        ]
    )


@server.tool()
def structured() -> types.CallToolResult:
    return types.CallToolResult(content=[], structured_content={"city": "Zürich"})


@server.tool()
def fail(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


@server.tool()
def refuse() -> str:
    raise MCPError(types.INVALID_PARAMS, "not today")


@server.tool(structured_output=False)
def flood() -> str:
    print("noise " * 100_000, file=sys.stderr)
    return "x" * 10_000_000


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()
    return "never"


@server.tool()
async def block(marker: str) -> str:
    """Stops the server's loop, deaf to SIGTERM, and with a child of its own."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"])
    Path(marker).write_text(f"{os.getpid()} {child.pid}")
    time.sleep(600)
    return "never"


@server.tool()
def die() -> str:
    os._exit(3)


def serve_http(port):
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer open-sesame") not in scope["headers"]:
            return await PlainTextResponse("no", 401)(scope, receive, send)
        await app(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


if sys.argv[1:2] == ["http"]:
    serve_http(int(sys.argv[2]))
else:
    server.run()
