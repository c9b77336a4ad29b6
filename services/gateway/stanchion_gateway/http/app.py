"""The gateway's ASGI application."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.conversations.requests import Conversations
from stanchion_gateway.http.access import Authenticate
from stanchion_gateway.http.admin_routes import ModelHost, admin_routes
from stanchion_gateway.http.audio_routes import audio_routes
from stanchion_gateway.http.batch_routes import batch_routes
from stanchion_gateway.http.docs_page import add_docs_page
from stanchion_gateway.http.errors import handle_errors
from stanchion_gateway.http.file_routes import file_routes
from stanchion_gateway.http.observed import observed
from stanchion_gateway.http.openapi import add_description
from stanchion_gateway.http.origins import CheckHostAndOrigin
from stanchion_gateway.http.response_routes import response_routes
from stanchion_gateway.http.root_path import under_root_path
from stanchion_gateway.http.status_routes import status_routes
from stanchion_gateway.http.task_routes import add_task_routes
from stanchion_gateway.pipeline.observation import Observer
from stanchion_shared import __version__
from stanchion_shared.service.metrics_page import RenderMetrics

_EXPOSED_HEADERS = [
    *("request-id", "retry-after", "x-request-id", "x-should-retry", "x-stanchion-warning"),
    *(
        f"x-ratelimit-{figure}-{unit}"
        for figure in ("limit", "remaining", "reset")
        for unit in ("requests", "tokens")
    ),
]


def create_app(
    conversations: Conversations,
    archive: Archive,
    observer: Observer,
    render_metrics: RenderMetrics,
    host: ModelHost | None = None,
) -> ASGIApp:
    pipeline = conversations.pipeline
    fleet, settings, keyring = pipeline.fleet, pipeline.settings, pipeline.meter.keyring
    app = FastAPI(title="Stanchion", version=__version__, openapi_url=None)
    add_task_routes(app, pipeline, conversations)
    app.include_router(audio_routes(pipeline))
    app.include_router(response_routes(conversations))
    app.include_router(file_routes(archive, settings))
    app.include_router(batch_routes(archive, fleet, settings))
    app.include_router(status_routes(fleet, render_metrics, keyring))
    app.include_router(admin_routes(fleet, keyring, host))
    if not settings.disable_fastapi_docs:
        add_docs_page(app)
        add_description(app, fleet, keyring)
    handle_errors(app)
    app.add_middleware(Authenticate, keyring=keyring)
    if settings.allowed_origins:  # added later and so asked sooner: a preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=_EXPOSED_HEADERS,
        )
    app.add_middleware(CheckHostAndOrigin, settings=settings)
    return under_root_path(observed(app, observer), settings.root_path)
