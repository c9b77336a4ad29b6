"""The page at `/`, and the figures that it polls."""

import base64
import hashlib
from importlib import resources

from fastapi import APIRouter, Response

from stanchion_gateway.dispatch.fleet import Fleet
from stanchion_gateway.http.body import json_response
from stanchion_gateway.protocols.adapter import Json
from stanchion_shared import __version__
from stanchion_shared.wire.messages import Heartbeat


def page_routes(fleet: Fleet) -> APIRouter:
    router = APIRouter(tags=["Status"])
    html, policy = _assemble()

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        headers = {"content-security-policy": policy, "cache-control": "no-cache"}
        return Response(html, headers=headers, media_type="text/html")

    @router.get("/fleet")
    async def describe_fleet() -> Response:
        """Every service that is alive, with each worker's load and each gateway's totals."""
        return json_response(
            {
                "version": __version__,
                "missing": fleet.missing(),
                "models": sorted(card.model for card in fleet.cards()),
                "services": [_describe(member) for member in fleet.members()],
            }
        )

    return router


def _assemble() -> tuple[str, str]:
    """Returns one document, and a policy under which only its own script and style apply."""
    folder = resources.files("stanchion_gateway.http") / "static"
    html = (folder / "index.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
    for tag, names in (("style", ["page.css"]), ("script", ["client.js", "fleet.js", "chat.js"])):
        source = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"{tag}-src 'sha256-{digest}'; "
    return html, policy + "form-action 'none'; frame-ancestors 'none'"


def _describe(member: Heartbeat) -> Json:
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
