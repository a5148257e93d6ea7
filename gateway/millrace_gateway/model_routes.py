"""Routes for models and their versions."""

from typing import Any

from fastapi import APIRouter, Response

from millrace_gateway.registry import Registry
from millrace_schemas.api import Listing, VersionView
from millrace_schemas.errors import BadInput, NotFound
from millrace_schemas.names import VersionRef
from millrace_services.layout import ADAPTER_FILES
from millrace_services.stage import Stage


def model_routes(stage: Stage) -> APIRouter:
    router = APIRouter(prefix="/v1/models")
    registry = Registry(stage)

    @router.get("")
    async def list_models() -> Listing[VersionView]:
        return Listing(data=await registry.views())

    @router.get("/{version}")
    async def get_model(version: str) -> VersionView:
        return await registry.view(version)

    @router.post("/{version}/promote")
    async def promote(version: str) -> VersionView:
        chosen = await registry.resolve(version)
        await registry.promote(chosen)
        return await registry.view(chosen.job.name)

    @router.post("/{name}/rollback")
    async def rollback(name: str) -> VersionView:
        await registry.rollback(_bare(name))
        return await registry.view(name)

    @router.delete("/{name}")
    async def delete_model(name: str) -> dict[str, Any]:
        await registry.delete(_bare(name))
        return {"id": name, "object": "model", "deleted": True}

    @router.get("/{version}/files/{file}")
    async def download(version: str, file: str) -> Response:
        """One of the two files of the version's adapter, as peft and vLLM load them."""
        found = await registry.resolve(version)
        if found.policy.adapter is None:
            raise BadInput(
                f"{found.name} is {found.policy.base_model} before any training, so it has no adapter"
            )
        if file not in ADAPTER_FILES:
            raise NotFound(f"an adapter's files are {' and '.join(ADAPTER_FILES)}")
        content = await stage.blobs.get(f"{found.policy.adapter}/{file}")
        return Response(content, media_type="application/octet-stream")

    return router


def _bare(name: str) -> str:
    reference = VersionRef.parse(name)
    if reference.number is not None:
        raise BadInput(f"this acts on the whole model, so give its name alone: {reference.name}")
    return name
