"""The routes that act on the whole server."""

from collections.abc import Mapping
from typing import Any, Protocol

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.http.access import require_admin
from stanchion_gateway.http.adapter_routes import adapter_routes
from stanchion_gateway.http.body import json_response, read_body
from stanchion_gateway.http.openapi import takes
from stanchion_gateway.json_input import parse_json
from stanchion_gateway.keys.keyring import Keyring
from stanchion_shared.errors import Problem, RequestError, bad_request

_MAX_BODY_BYTES = 2**20


class ModelHost(Protocol):
    """Runs models beside the gateway. Its coroutines raise `RequestError`."""

    def states(self) -> dict[str, str]: ...

    async def load(self, flags: Mapping[str, Any]) -> str:
        """Returns the served name, once the model answers."""

    async def unload(self, name: str) -> None: ...


class LoadModelRequest(BaseModel):
    """Any further field is one of `stanchion worker`'s flags, such as `max_model_len`."""

    model_config = ConfigDict(extra="allow")

    model: str


def admin_routes(fleet: GatewayService, keyring: Keyring, host: ModelHost | None) -> APIRouter:
    router = APIRouter(tags=["Admin"])
    router.include_router(adapter_routes(fleet, keyring))

    def require_host(http: Request) -> ModelHost:
        require_admin(http, keyring)
        if host is None:
            message = (
                "This gateway belongs to a fleet over NATS, whose models come and go with their "
                "workers; start or stop a `stanchion worker`."
            )
            raise RequestError(Problem(409, "not_a_host", message))
        return host

    @router.get("/admin/models")
    async def list_hosted_models(http: Request) -> Response:
        """Unlike /v1/models, also those that are loading or unloading."""
        states = require_host(http).states()
        data = [{"id": name, "object": "model", "state": state} for name, state in states.items()]
        return json_response({"object": "list", "data": data})

    @router.post("/admin/models", openapi_extra=takes(LoadModelRequest))
    async def load_model(http: Request) -> Response:
        """Answers once the model does. The load goes on if the caller leaves."""
        models = require_host(http)
        source = await read_body(http, _MAX_BODY_BYTES, "name a chat template by its file")
        if not isinstance(flags := parse_json(source, max_depth=32), dict):
            raise bad_request('The body must be an object, such as {"model": "NAME"}.')
        return json_response({"id": await models.load(flags), "object": "model"})

    @router.delete("/admin/models/{name:path}")
    async def unload_model(http: Request, name: str) -> Response:
        """The model takes no new request. Answers once those in hand have ended."""
        await require_host(http).unload(name)
        return json_response({"id": name, "object": "model", "deleted": True})

    @router.get("/admin/usage")
    async def usage(http: Request) -> Response:
        """By key and model, summed over the gateways that run, since each started."""
        require_admin(http, keyring)
        return json_response({"object": "list", "data": await fleet.gather_usage()})

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(http: Request) -> Response:
        """Empties every worker's, for all keys. So with several keys, only an admin may."""
        if not keyring.has_one_user:
            require_admin(http, keyring)
        await fleet.reset_prefix_caches()
        return json_response({"success": True})

    return router
