"""The health probes and metrics of a service that has no API of its own."""

from collections.abc import Iterable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stanchion_shared.service import Service


class _Merged:
    """Services that share a process, several workers among them, share one page of metrics."""

    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for service in self._services:
            for family in service.registry.collect():
                if (merged := families.setdefault(family.name, family)) is not family:
                    merged.samples += family.samples
        return families.values()


def render_metrics(services: Sequence[Service]) -> bytes:
    return generate_latest(_Merged(services))


def probe_app(service: Service) -> Starlette:
    async def health(_: Request) -> Response:
        if missing := service.missing():
            return JSONResponse({"status": "unavailable", "missing": missing}, 503)
        return JSONResponse({"status": "ok"})

    async def ready(_: Request) -> Response:
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    async def live(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(render_metrics([service]), media_type=CONTENT_TYPE_LATEST)

    return Starlette(routes=[Route(f"/{f.__name__}", f) for f in (health, ready, live, metrics)])
