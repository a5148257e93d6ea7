"""vLLM's HTTP protocol, as far as Millrace needs it."""

import asyncio
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from millrace_inference.catalog import Catalog
from millrace_schemas.completions import (
    Completion,
    CompletionChoice,
    CompletionRequest,
    Logprobs,
    Usage,
    token_name,
)
from millrace_schemas.errors import BadInput
from millrace_services.http_server import answer_errors_as_openai, bearer_token, unless_disconnected

if TYPE_CHECKING:
    from millrace_inference.engine import Engine
    from millrace_inference.sequence import Sequence


class AdapterName(BaseModel):
    lora_name: str


class AdapterSource(AdapterName):
    lora_path: str


def create_app(catalog: Catalog, api_key: str) -> FastAPI:
    async def authorize(request: Request) -> None:
        if not secrets.compare_digest(bearer_token(request).encode(), api_key.encode()):
            raise HTTPException(401, "wrong API key")

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        try:
            asked = msgspec.json.decode(await request.body(), type=CompletionRequest)
        except msgspec.DecodeError as error:
            raise BadInput(str(error)) from error
        completion = await unless_disconnected(request, _complete(catalog, asked))
        return Response(msgspec.json.encode(completion), media_type="application/json")

    @v1.get("/models")
    async def models() -> dict[str, Any]:
        cards = [
            {
                "id": name,
                "object": "model",
                "parent": each.parent,
                "max_model_len": each.engine.context_tokens,
            }
            for name, each in catalog.served.items()
        ]
        return {"object": "list", "data": cards}

    @v1.post("/load_lora_adapter", response_class=PlainTextResponse)
    async def load_adapter(source: AdapterSource) -> str:
        await catalog.load_adapter(source.lora_name, Path(source.lora_path))
        return f"Success: LoRA adapter '{source.lora_name}' added successfully."

    @v1.post("/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_adapter(adapter: AdapterName) -> str:
        catalog.unload(adapter.lora_name)
        return f"Success: LoRA adapter '{adapter.lora_name}' removed successfully."

    app = FastAPI(title="Millrace engine", openapi_url=None)
    app.include_router(v1)
    app.get("/health")(lambda: Response())
    answer_errors_as_openai(app)
    return app


async def _complete(catalog: Catalog, asked: CompletionRequest) -> Completion:
    engine, adapter, _ = catalog.use(asked.model)
    prompt = engine.tokenizer.encode(asked.prompt) if isinstance(asked.prompt, str) else asked.prompt
    if asked.structured_outputs:  # compiling a grammar can take a second
        sequences = await asyncio.to_thread(engine.submit, adapter, prompt, asked)
    else:
        sequences = engine.submit(adapter, prompt, asked)
    await asyncio.gather(*(asyncio.wrap_future(sequence.finished) for sequence in sequences))
    sampled = sum(len(sequence.logprobs) for sequence in sequences)
    return Completion(
        id=f"cmpl-{secrets.token_hex(12)}",
        created=int(time.time()),
        model=asked.model,
        choices=[_choice(engine, asked, index, sequence) for index, sequence in enumerate(sequences)],
        usage=Usage(len(prompt), sampled, len(prompt) + sampled),
    )


def _choice(engine: "Engine", asked: CompletionRequest, index: int, sequence: "Sequence") -> CompletionChoice:
    name = token_name if asked.return_tokens_as_token_ids else engine.tokenizer.decode
    logprobs = None
    if asked.logprobs is not None:
        logprobs = Logprobs(
            tokens=[name(token) for token in sequence.sampled],
            token_logprobs=list(sequence.logprobs),
            top_logprobs=[
                {name(token): value for token, value in top.items()} for top in sequence.alternatives
            ],
        )
    return CompletionChoice(
        index=index,
        text=engine.text(sequence),
        finish_reason=sequence.finished.result(),
        token_ids=sequence.sampled if asked.return_token_ids else None,
        logprobs=logprobs,
    )
