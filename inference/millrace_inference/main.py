"""The inference stage: the embedded engine behind vLLM's protocol, and its weight agent."""

import secrets
import socket

from millrace_inference.agent import WeightAgent
from millrace_inference.api import create_app
from millrace_inference.catalog import Catalog
from millrace_schemas.records import Endpoint
from millrace_services.addresses import EVERY_ADDRESS, http_url, listen
from millrace_services.hardware import prefer_huge_pages
from millrace_services.http_server import serve_http
from millrace_services.stage import Stage


async def serve(stage: Stage) -> None:
    prefer_huge_pages()
    catalog = Catalog(stage.settings)
    await WeightAgent(stage, catalog).subscribe()
    host = stage.settings.host
    listener = listen(host, 0)
    # Callers learn the address and the key from the broker, which has its own credential.
    reachable_at = socket.gethostname() if host in EVERY_ADDRESS else host
    stage.endpoint = Endpoint(http_url(reachable_at, listener.getsockname()[1]), secrets.token_urlsafe(24))
    await stage.announce()
    try:
        await serve_http(stage, create_app(catalog, stage.endpoint.api_key), listener)
    finally:
        catalog.close()
