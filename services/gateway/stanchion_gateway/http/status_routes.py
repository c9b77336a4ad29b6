"""The routes that report on the server."""

import time

from fastapi import APIRouter, Response

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.http.body import json_response
from stanchion_gateway.http.page import assemble_page
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.errors import error_body
from stanchion_shared import __version__
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.service.metrics_page import RenderMetrics
from stanchion_shared.service.probes import Probes
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Heartbeat


def status_routes(fleet: GatewayService, render_metrics: RenderMetrics) -> APIRouter:
    router = APIRouter(tags=["Status"])
    started, (html, headers) = int(time.time()), assemble_page()

    def describe(card: Card) -> Json:
        return {
            "id": card.model,
            "object": "model",
            "created": started,
            "owned_by": "stanchion",
            "max_model_len": card.max_sequence_tokens,
        }

    probes = Probes("gateway", fleet, render_metrics, _as_error)
    for handler in (probes.health, probes.ready, probes.live):
        router.get(f"/{handler.__name__}")(handler)
    router.get("/metrics", response_class=Response)(probes.metrics)
    router.get("/ping")(router.post("/ping")(probes.health))

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(html, headers=headers, media_type="text/html")

    @router.get("/fleet")
    async def describe_fleet() -> Response:
        """Every service that is alive, with each worker's load and each gateway's totals."""
        return json_response(
            {
                "version": __version__,
                "missing": fleet.missing(),
                "models": sorted(card.model for card in fleet.cards()),
                "services": [_member(member) for member in fleet.members()],
            }
        )

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @router.get("/load")
    async def load() -> Response:
        """The sequences that run or wait, in total and by model."""
        models = {
            name: {
                "running": load.num_running,
                "waiting": load.num_waiting,
                "pending_tokens": load.num_pending_tokens,
            }
            for name, load in fleet.loads().items()
        }
        total = sum(model["running"] + model["waiting"] for model in models.values())
        return json_response({"server_load": total, "models": models})

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [describe(c) for c in fleet.cards()]})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        for card in fleet.cards():
            if card.model == name:
                return json_response(describe(card))
        message = f"The model {name[:200]!r} is not served; /v1/models lists those that are."
        raise RequestError(Problem(404, "model_not_found", message, "model"))

    return router


def _member(member: Heartbeat) -> Json:
    described: Json = {"id": member.sender, "role": member.role, "state": member.state}
    if member.role == "scheduler":
        described["waiting"] = sum(load.num_waiting for load in member.queues.values())
    elif member.role == "worker":
        card, load = member.card, member.load
        described |= {
            "model": member.model,
            "backend": card.backend if card else None,
            "running": load.num_running,
            "waiting": load.num_waiting,
            "kv_used_tokens": load.num_used_blocks * card.block_size if card else 0,
            "kv_pool_tokens": card.pool_tokens if card else 0,
        }
    elif traffic := member.traffic:
        described |= {
            "prompt_tokens": traffic.num_prompt_tokens,
            "cached_tokens": traffic.num_cached_tokens,
            "generated_tokens": traffic.num_generated_tokens,
        }
    return described


def _as_error(missing: list[str]) -> Json:
    return error_body(Problem(503, "unavailable", f"Not serving: {'; '.join(missing)}."))
