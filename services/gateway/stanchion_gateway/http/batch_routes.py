"""/v1/batches. These routes only write records, which any gateway's runner then acts on."""

from typing import Annotated, get_args

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.records import Batch, Status
from stanchion_gateway.batches.usage import TokenCounts
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.http.access import key_of, tenant_of
from stanchion_gateway.http.body import json_response, read_body
from stanchion_gateway.http.listing import list_page
from stanchion_gateway.http.openapi import takes
from stanchion_gateway.json_input import parse_json
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.registry import BATCH_PATHS
from stanchion_gateway.protocols.shapes import PositiveCount, Shape, validate
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.records import now
from stanchion_shared.errors import Problem, RequestError, bad_request

_MAX_BODY_BYTES = 2**17
_MAX_UNFINISHED = 100  # for one key


class ExpiresAfter(Shape):
    seconds: PositiveCount


class BatchRequest(Shape):
    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,2}h$")] = "24h"
    metadata: dict[str, str] | None = None
    output_expires_after: ExpiresAfter | None = None

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        if endpoint not in BATCH_PATHS:
            raise ValueError(f"must be one of {', '.join(BATCH_PATHS)}")
        return endpoint


def batch_routes(archive: Archive, fleet: GatewayService, settings: GatewaySettings) -> APIRouter:
    router = APIRouter(tags=["Batches"])

    @router.post("/v1/batches", openapi_extra=takes(BatchRequest))
    async def create_batch(http: Request) -> Response:
        source = await read_body(http, _MAX_BODY_BYTES, "shorten its metadata")
        body = parse_json(source, max_depth=settings.max_json_depth)
        request, tenant = validate(BatchRequest, body), tenant_of(http)
        if (await archive.visible_file(tenant, request.input_file_id)).purpose != "batch":
            message = "input_file_id names a file of results; upload one with the purpose batch."
            raise bad_request(message, param="input_file_id")
        if len(await archive.unfinished(tenant)) >= _MAX_UNFINISHED:
            message = f"This key has {_MAX_UNFINISHED} unfinished batches; wait, or cancel some."
            raise RequestError(Problem(429, "too_many_batches", message, retry_after_s=60))
        asked, created_at = request.output_expires_after, now()
        allowed = key_of(http).models
        offered = fleet.offered(allowed)
        aliases = [alias for names in offered.values() for alias in names]
        batch = Batch(
            id=Batch.new_id(),
            tenant=tenant,
            created_at=created_at,
            endpoint=request.endpoint,
            input_file_id=request.input_file_id,
            completion_window=request.completion_window,
            expires_at=created_at + 3600 * int(request.completion_window.removesuffix("h")),
            metadata=request.metadata,
            models=sorted(offered),
            aliases=[*aliases, *fleet.adapters(allowed)],
            output_ttl_s=min(asked.seconds, settings.file_ttl) if asked else settings.file_ttl,
        )
        await archive.add_batch(batch)
        return json_response(_describe(batch))

    @router.get("/v1/batches")
    async def list_batches(http: Request) -> Response:
        tenant = tenant_of(http)

        async def describe(batch_id: str) -> Json:
            return _describe(await archive.batches.get(tenant, batch_id))

        return await list_page(http, await archive.batches.ids(tenant), describe, default_limit=20)

    @router.get("/v1/batches/{batch_id}")
    async def get_batch(http: Request, batch_id: str) -> Response:
        return json_response(_describe(await archive.batches.get(tenant_of(http), batch_id)))

    @router.post("/v1/batches/{batch_id}/cancel")
    async def cancel_batch(http: Request, batch_id: str) -> Response:
        """Answers that are finished are kept. Every other line gets an error result."""
        batch = await archive.batches.update(tenant_of(http), batch_id, _cancel)
        return json_response(_describe(batch))

    return router


def _cancel(batch: Batch) -> None:
    if batch.status in ("validating", "in_progress"):
        batch.enter("cancelling")
    elif batch.status not in ("cancelling", "cancelled"):
        message = f"The batch is {batch.status}, so there is nothing left to cancel."
        raise RequestError(Problem(409, "batch_not_cancellable", message))


def _describe(batch: Batch) -> Json:
    has_files = batch.has_ended and batch.status != "failed"
    errors = None
    if problem := batch.problem or batch.paused_by:
        error = {"code": problem.code, "message": problem.message, "param": None, "line": None}
        errors = {"object": "list", "data": [error]}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "errors": errors,
        "output_file_id": batch.output_file_id if has_files and batch.num_completed else None,
        "error_file_id": batch.error_file_id if has_files and batch.num_failed else None,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{s}_at": batch.entered_at.get(s) for s in get_args(Status) if s != "validating"},
        "request_counts": {
            "total": batch.num_lines,
            "completed": batch.num_completed,
            "failed": batch.num_failed,
        },
        "usage": _describe_usage(batch.usage if batch.num_completed else TokenCounts()),
        "metadata": batch.metadata,
    }


def _describe_usage(usage: TokenCounts | None) -> Json | None:
    if usage is None:
        return None
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {"cached_tokens": usage.cached},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }
