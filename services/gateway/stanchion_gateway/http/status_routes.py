"""The routes that report on the server."""

import time

from fastapi import APIRouter, Request, Response

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.dispatch.usage import usage_page
from stanchion_gateway.http.access import key_of
from stanchion_gateway.http.body import json_response
from stanchion_gateway.http.page import assemble_page
from stanchion_gateway.keys.keyring import Keyring
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.errors import error_body
from stanchion_shared import __version__
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.service.metrics_page import CONTENT_TYPE, RenderMetrics
from stanchion_shared.service.probes import Probes
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Heartbeat


def status_routes(
    fleet: GatewayService, render_metrics: RenderMetrics, keyring: Keyring
) -> APIRouter:
    router = APIRouter(tags=["Status"])
    started, (html, headers) = int(time.time()), assemble_page()

    def described_models(http: Request) -> dict[str, Json]:
        """By each of their names, and then the adapters."""
        allowed = key_of(http).models
        aliases = fleet.offered(allowed)
        models = {
            name: described(name, card)
            for card in fleet.cards(allowed)
            for name in (card.model, *aliases[card.model])
        }
        bases = {card.model: card for card in fleet.cards()}
        for name, each in sorted(fleet.adapters(allowed).items()):
            origin = {"root": each.adapter.source, "parent": each.base}
            models[name] = described(name, bases[each.base]) | origin
        return models

    def described(name: str, card: Card) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "stanchion",
            "max_model_len": card.max_sequence_tokens,
            "root": card.model,
            "parent": None,
        }

    probes = Probes("gateway", fleet, render_metrics, _as_error)
    for name in ("health", "ready", "live", "ping"):
        handler = probes.health if name == "ping" else getattr(probes, name)
        router.get(f"/{name}")(handler)
        router.head(f"/{name}", include_in_schema=False)(handler)
    router.post("/ping")(probes.health)

    @router.get("/metrics", response_class=Response)
    async def metrics(http: Request) -> Response:
        """Prometheus metrics. Only an admin is shown the usage of other keys.

        A key that has a list of models is shown nothing but its usage.
        """
        key = key_of(http)
        only_key = None if key.is_admin or keyring.has_one_user else key.name
        page = await render_metrics() if key.is_admin or key.models is None else b""
        page += usage_page(fleet.usage, only_key)
        return Response(page, media_type=CONTENT_TYPE)

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(html, headers=headers, media_type="text/html")

    @router.get("/fleet")
    async def describe_fleet(http: Request) -> Response:
        """Every service that is alive, with each worker's load and each gateway's totals."""
        key = key_of(http)
        cards, members = {card.model: card for card in fleet.cards(key.models)}, fleet.members()
        bases = {card.model: card for card in fleet.cards()}
        adapters = {name: bases[each.base] for name, each in fleet.adapters(key.models).items()}
        named = cards | adapters
        if key.models is not None:
            shown = {None, *fleet.offered(key.models)}
            members = [member for member in members if member.model in shown]
        return json_response(
            {
                "version": __version__,
                "missing": fleet.missing(),
                "models": [*sorted(cards), *sorted(adapters)],
                "tasks": {name: _task(card) for name, card in named.items()},
                "max_images": {n: c.images.max_per_prompt for n, c in named.items() if c.images},
                "services": [_member(member) for member in members],
                "is_admin": key.is_admin,
            }
        )

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @router.get("/load")
    async def load(http: Request) -> Response:
        """The sequences that run or wait, in total and by model."""
        allowed = key_of(http).models
        models = {
            name: {
                "running": load.num_running,
                "waiting": load.num_waiting,
                "pending_tokens": load.num_pending_tokens,
            }
            for name, load in fleet.loads().items()
            if allowed is None or name in fleet.offered(allowed)
        }
        total = sum(model["running"] + model["waiting"] for model in models.values())
        return json_response({"server_load": total, "models": models})

    @router.get("/v1/models")
    async def list_models(http: Request) -> Response:
        return json_response({"object": "list", "data": list(described_models(http).values())})

    @router.get("/v1/models/{name:path}")
    async def get_model(http: Request, name: str) -> Response:
        if model := described_models(http).get(name):
            return json_response(model)
        message = f"The model {name[:200]!r} is not served; /v1/models lists those that are."
        raise RequestError(Problem(404, "model_not_found", message, "model"))

    return router


def _task(card: Card) -> str:
    return card.encoder.task if card.encoder else "transcribe" if card.speech else "generate"


def _member(member: Heartbeat) -> Json:
    described: Json = {"id": member.sender, "role": member.role, "state": member.state}
    if member.role == "scheduler":
        described["waiting"] = sum(load.num_waiting for load in member.queues.values())
    elif member.role == "worker":
        card, load = member.card, member.load
        pool = card if card and (card.encoder is None or card.encoder.caches) else None
        described |= {
            "model": member.model,
            "backend": card.backend if card else None,
            "running": load.num_running,
            "waiting": load.num_waiting,
            "kv_used_tokens": load.num_used_blocks * pool.block_size if pool else 0,
            "kv_pool_tokens": pool.pool_tokens if pool else 0,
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
