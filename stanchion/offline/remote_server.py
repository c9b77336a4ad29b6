"""Sends a batch's lines to a server that is already running."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
import msgspec

from stanchion_gateway.batches.lines import RequestLine
from stanchion_gateway.batches.results import Post
from stanchion_gateway.http.task_routes import BACKGROUND_HEADER
from stanchion_gateway.protocols.adapter import Reply
from stanchion_shared.errors import StartupError

log = logging.getLogger(__name__)


@asynccontextmanager
async def remote_server(url: str, api_key: str | None) -> AsyncIterator[Post]:
    """A server that is absent at the start is a mistake. One that goes later is waited for."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = [BACKGROUND_HEADER, (b"content-type", b"application/json")]
    if api_key:
        headers.append((b"authorization", f"Bearer {api_key}".encode()))
    is_away = False

    async def post(line: RequestLine) -> Reply:
        nonlocal is_away
        try:
            response = await client.post(url + line.url, content=line.body)
        except httpx.RequestError as error:
            if not is_away:
                log.warning("Lost the server (%s); waiting for it", type(error).__name__)
            is_away = True
            return Reply(503, "", b"null")
        is_away = False
        _check_key(response)
        return Reply(
            response.status_code, response.headers.get("x-request-id", ""), _body(response)
        )

    async with httpx.AsyncClient(
        headers=headers,
        timeout=httpx.Timeout(None, connect=30),  # a request may queue for any length of time
        # httpx walks all its idle connections for each request, which costs more than a new one.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=8),
    ) as client:
        try:
            response = await client.get(f"{url}/v1/models", timeout=30)
        except (httpx.RequestError, httpx.InvalidURL) as error:
            reason = str(error) or type(error).__name__
            raise StartupError(f"Cannot reach the server at --url: {reason}") from None
        _check_key(response)
        if response.status_code == 404:
            raise StartupError("The server at --url has no /v1/models; check the address")
        yield post


def _check_key(response: httpx.Response) -> None:
    if response.status_code == 401:
        raise StartupError("The server refused the API key; give one of its keys with --api-key")


def _body(response: httpx.Response) -> bytes:
    """A proxy's error page is no JSON, and another server's JSON may span lines."""
    try:
        return msgspec.json.encode(msgspec.json.decode(response.content))
    except (msgspec.DecodeError, UnicodeError):
        return msgspec.json.encode({"error": {"message": response.text[:1000]}})
