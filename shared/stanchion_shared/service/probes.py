"""Health probes and metrics, on a port of their own."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stanchion_shared.service.base import Service
from stanchion_shared.service.metrics_page import CONTENT_TYPE, RenderMetrics


def probe_app(service: Service, render_metrics: RenderMetrics) -> Starlette:
    async def health(_: Request) -> Response:
        if missing := service.missing():
            return JSONResponse({"status": "unavailable", "missing": missing}, 503)
        return JSONResponse({"status": "ok"})

    async def ready(_: Request) -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    async def live(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(await render_metrics(), media_type=CONTENT_TYPE)

    return Starlette(routes=[Route(f"/{f.__name__}", f) for f in (health, ready, live, metrics)])
