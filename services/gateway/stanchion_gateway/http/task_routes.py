"""The routes of every protocol's endpoints."""

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.routing import Route

from stanchion_gateway.conversations.requests import Conversations, Queued
from stanchion_gateway.http.access import tenant_of
from stanchion_gateway.http.body import read_body
from stanchion_gateway.http.delivery import Delivery
from stanchion_gateway.http.openapi import takes
from stanchion_gateway.http.response_routes import queued_response
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.protocols.adapter import Endpoint
from stanchion_gateway.protocols.registry import ENDPOINTS

BACKGROUND_HEADER = (b"x-stanchion-priority", b"background")  # marks a request as bulk work


def caller_of(http: Request) -> Caller:
    return Caller(tenant_of(http), BACKGROUND_HEADER in http.scope["headers"])


def add_task_routes(app: FastAPI, pipeline: Pipeline, conversations: Conversations) -> None:
    router = APIRouter()

    def add(endpoint: Endpoint) -> None:
        async def serve(http: Request) -> Response:
            source = await read_body(http, pipeline.settings.max_body_bytes)
            caller = caller_of(http)
            work = await conversations.read(endpoint, source, caller)
            if isinstance(work, Queued):
                return queued_response(conversations, work)
            return Delivery(pipeline, work, caller, endpoint.id_header)

        for path in endpoint.paths:
            # The plain route answers, in less time. FastAPI's own is what /docs shows.
            app.router.routes.append(Route(path, serve, methods=["POST"]))
            router.post(
                path,
                name=endpoint.name,
                tags=[endpoint.tag],
                description=endpoint.description,
                openapi_extra=takes(*endpoint.bodies),
            )(serve)

    for endpoint in ENDPOINTS:
        add(endpoint)
    app.include_router(router)
