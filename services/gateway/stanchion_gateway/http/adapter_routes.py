"""vLLM's routes for loading and unloading adapters, which here are an admin's."""

from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import AfterValidator, Field

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.http.access import require_admin
from stanchion_gateway.http.body import read_body
from stanchion_gateway.http.openapi import takes
from stanchion_gateway.json_input import parse_json
from stanchion_gateway.keys.keyring import Keyring
from stanchion_gateway.protocols.shapes import Shape, Valid, validate

_MAX_BODY_BYTES = 2**16


def _check_name(name: str) -> str:
    """A metric lists names with commas between them."""
    if not name.isprintable() or "," in name:
        raise ValueError("must be printable and have no comma")
    return name


class LoadAdapterRequest(Shape):
    lora_name: Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_check_name)]
    lora_path: Annotated[str, Field(min_length=1, max_length=1024)]
    load_inplace: bool = False
    base_model_name: str | None = None


class UnloadAdapterRequest(Shape):
    lora_name: Annotated[str, Field(min_length=1, max_length=1024)]


def adapter_routes(fleet: GatewayService, keyring: Keyring) -> APIRouter:
    router = APIRouter()

    async def read(http: Request, shape: type[Valid]) -> Valid:
        require_admin(http, keyring)
        source = await read_body(http, _MAX_BODY_BYTES, "send only a name and a path")
        return validate(shape, parse_json(source, max_depth=32))

    def usual_base(name: str) -> str | None:
        """That of the adapter which is being replaced, or the only one that may take any."""
        if replaced := fleet.adapters().get(name):
            return replaced.base
        without = {card.model for card in fleet.cards()} - fleet.adapter_loader.bases()
        bases = sorted(fleet.offered().keys() - without)
        if len(bases) > 1:
            raise bad_field("base_model_name", f"is required; choose from {', '.join(bases)}")
        return bases[0] if bases else min(fleet.offered(), default=None)

    @router.post("/v1/load_lora_adapter", openapi_extra=takes(LoadAdapterRequest))
    async def load_lora_adapter(http: Request) -> PlainTextResponse:
        """`lora_path` is a folder that every worker can read, or a repository on the hub."""
        request = await read(http, LoadAdapterRequest)
        name = request.lora_name
        card, _ = await fleet.model(request.base_model_name or usual_base(name))
        await fleet.adapter_loader.load(
            name, card.model, request.lora_path, may_replace=request.load_inplace
        )
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @router.post("/v1/unload_lora_adapter", openapi_extra=takes(UnloadAdapterRequest))
    async def unload_lora_adapter(http: Request) -> PlainTextResponse:
        """Requests that have begun finish with it."""
        name = (await read(http, UnloadAdapterRequest)).lora_name
        await fleet.adapter_loader.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router
