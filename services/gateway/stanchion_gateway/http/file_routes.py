"""/v1/files: the inputs and results of batches, and images that requests name by id."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.records import File
from stanchion_gateway.http.access import tenant_of
from stanchion_gateway.http.body import json_response
from stanchion_gateway.http.listing import list_page
from stanchion_gateway.http.upload import Upload
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.shapes import Shape, validate
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.records import now

_UNFINISHED_UPLOAD_S = 24 * 3600


class _Form(Shape):
    purpose: Literal["batch", "vision", "user_data"]
    ttl_s: int | None = Field(None, ge=1, alias="expires_after[seconds]")


def file_routes(archive: Archive, settings: GatewaySettings) -> APIRouter:
    router = APIRouter(tags=["Batches"])

    @router.post("/v1/files")
    async def upload_file(http: Request) -> Response:
        """multipart/form-data, with `file` and a `purpose`: `batch`, `vision` or `user_data`."""
        upload = Upload(http, settings.max_file_bytes)
        tenant = tenant_of(http)
        file = File(id=File.new_id(), tenant=tenant, expires_at=now() + _UNFINISHED_UPLOAD_S)
        async with archive.receiving(file, upload.content()):
            form = validate(_Form, upload.fields)
            ttl_s = min(form.ttl_s or settings.file_ttl, settings.file_ttl)
            file.filename, file.created_at = upload.filename or "", now()
            file.purpose, file.expires_at = form.purpose, file.created_at + ttl_s
        return json_response(_describe(file))

    @router.get("/v1/files")
    async def list_files(http: Request) -> Response:
        tenant, purpose = tenant_of(http), http.query_params.get("purpose")

        async def describe(file_id: str) -> Json | None:
            file = await archive.visible_file(tenant, file_id)
            return _describe(file) if purpose in (None, file.purpose) else None

        return await list_page(http, await archive.files.ids(tenant), describe, default_limit=1000)

    @router.get("/v1/files/{file_id}")
    async def get_file(http: Request, file_id: str) -> Response:
        return json_response(_describe(await archive.visible_file(tenant_of(http), file_id)))

    @router.get("/v1/files/{file_id}/content")
    async def download_file(http: Request, file_id: str) -> Response:
        file = await archive.visible_file(tenant_of(http), file_id)
        # With a length, a client can tell a download that broke off from a short file.
        headers = {"content-length": str(file.num_bytes)}
        content = archive.read_content(file)
        return StreamingResponse(content, headers=headers, media_type="application/octet-stream")

    @router.delete("/v1/files/{file_id}")
    async def delete_file(http: Request, file_id: str) -> Response:
        await archive.delete_file(await archive.visible_file(tenant_of(http), file_id))
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


def _describe(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.num_bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
