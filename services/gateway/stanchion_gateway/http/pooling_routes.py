"""The routes that an encoder answers: embeddings, pooling, scores and rankings."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from stanchion_gateway.dispatch.fleet import Fleet
from stanchion_gateway.http.access import tenant_of
from stanchion_gateway.http.body import read_request
from stanchion_gateway.http.delivery import WhileConnected
from stanchion_gateway.http.errors import json_response
from stanchion_gateway.http.openapi import takes
from stanchion_gateway.json_input import validate
from stanchion_gateway.pipeline.encoder_plan import PoolingPlanner
from stanchion_gateway.pipeline.observation import current_exchange
from stanchion_gateway.pipeline.stages import compute, reply
from stanchion_gateway.protocols.pooling import (
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codecs
from stanchion_shared.telemetry.logs import current_request_id

_AnyRequest = EmbeddingRequest | ScoreRequest | RerankRequest

_INLINE_VALUES = 2**14  # fewer are spelled faster than a thread is woken


class _Deferred(WhileConnected):
    def __init__(self, answer: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._answer = answer

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._answer()
        await response(scope, receive, send)


def pooling_routes(fleet: Fleet, settings: GatewaySettings) -> APIRouter:
    router = APIRouter(tags=["Embeddings and reranking"])
    codecs = Codecs()

    async def answer(request: _AnyRequest, tenant: str) -> Response:
        model = await fleet.model(request.model or None)
        planner = PoolingPlanner(model, await codecs.get(model), settings.max_prompts)
        job = await asyncio.to_thread(planner.plan, request)
        exchange, request_id = current_exchange(), f"{job.operation}-{secrets.token_hex(16)}"
        exchange.pooling_job, exchange.request_id = job, request_id
        current_request_id.set(request_id)
        headers = {"x-request-id": request_id}
        if job.warning:
            headers["x-stanchion-warning"] = job.warning
        vectors = await compute(fleet, job, tenant=tenant, request_id=request_id)

        def spell() -> Response:
            return json_response(reply(job, vectors, request_id), headers=headers)

        return spell() if vectors.size <= _INLINE_VALUES else await asyncio.to_thread(spell)

    async def serve(http: Request, shape: type[_AnyRequest]) -> Response:
        request = await read_request(http, settings, lambda body: validate(shape, body))
        return _Deferred(lambda: answer(request, tenant_of(http.scope)))

    @router.post("/v1/embeddings", openapi_extra=takes(EmbeddingRequest))
    async def embeddings(http: Request) -> Response:
        return await serve(http, EmbeddingRequest)

    @router.post("/pooling", openapi_extra=takes(PoolingRequest))
    async def pooling(http: Request) -> Response:
        """Any encoder's output for each input: an embedding, or a value for each label."""
        return await serve(http, PoolingRequest)

    @router.post("/score", openapi_extra=takes(ScoreRequest))
    @router.post("/v1/score", openapi_extra=takes(ScoreRequest))
    async def score(http: Request) -> Response:
        """A cross-encoder's score for each pair, or the cosine of an embedding model's vectors."""
        return await serve(http, ScoreRequest)

    @router.post("/rerank", openapi_extra=takes(RerankRequest))
    @router.post("/v1/rerank", openapi_extra=takes(RerankRequest))
    @router.post("/v2/rerank", openapi_extra=takes(RerankRequest))
    async def rerank(http: Request) -> Response:
        """The documents by their score against the query, best first."""
        return await serve(http, RerankRequest)

    return router
