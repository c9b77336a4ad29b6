"""HTTP/1.1 with streamed responses, on asyncio and httptools.

httpx costs too much an event for a client that shares its cores with the server. aiohttp would
do, but wherever it is installed nats-py imports it, which slows the start of every service.
"""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import httptools

from stanchion.bench.reply_reader import RequestFailedError, explain

_CONNECT_TIMEOUT_S = 30


class Response(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._parser = httptools.HttpResponseParser(self)
        self._status: int | None = None
        self._parts: list[bytes] = []
        self._ends_with_connection = True
        self._is_complete = False
        self._failure: str | None = None
        self._changed = asyncio.Event()
        self._heard_at = time.monotonic()

    async def read_some(self) -> bytes:
        """Returns as much of the body as has come, and nothing only at its end."""
        while not self._parts and not self._is_complete:
            await self._wait()
        data = b"".join(self._parts)
        self._parts.clear()
        return data

    async def read_all(self) -> bytes:
        while not self._is_complete:
            await self._wait()
        return await self.read_some()

    async def check_status(self) -> None:
        while self._status is None:
            await self._wait()
        if self._status != 200:
            raise RequestFailedError(f"HTTP {self._status}: {explain(await self.read_all())}")

    def connection_made(self, _: asyncio.BaseTransport) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            self._timeout_s, self._watch_for_silence
        )

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(f"the answer is not HTTP ({error})")
        self._changed.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        if error is None and self._status is not None and self._ends_with_connection:
            self._is_complete = True
        self._fail("the connection closed before the answer was complete")

    def on_header(self, name: bytes, _: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_with_connection = False

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        self._is_complete = True

    async def _wait(self) -> None:
        if self._failure:
            raise RequestFailedError(self._failure)
        self._changed.clear()
        await self._changed.wait()

    def _fail(self, reason: str) -> None:
        """Fails the next read that has to wait. What has already come can still be read."""
        self._failure = self._failure or reason
        self._changed.set()

    def _watch_for_silence(self) -> None:
        # One timer for the whole response: setting one for every read costs more than the read.
        left_s = self._heard_at + self._timeout_s - time.monotonic()
        if left_s > 0:
            self._timer = asyncio.get_running_loop().call_later(left_s, self._watch_for_silence)
        else:
            self._fail(f"nothing came for {self._timeout_s:g} s; raise --timeout to wait longer")


class Transport:
    """Opens a connection for each request.

    A kept one can be closed by its server just as it is reused, and it holds one of llama.cpp's
    threads meanwhile.
    """

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname or "", parts.port or (443 if self._tls else 80)
        self._base_path = parts.path
        self._timeout_s = timeout_s
        self._headers = [
            f"Host: {parts.netloc}",
            "Connection: close",
            "Content-Type: application/json",
            "Accept-Encoding: identity",  # compression would hold tokens back
        ]
        if api_key:
            self._headers.append(f"Authorization: Bearer {api_key.strip()}")

    @contextlib.asynccontextmanager
    async def request(self, method: str, path: str, body: bytes = b"") -> AsyncIterator[Response]:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                connection, response = await asyncio.get_running_loop().create_connection(
                    lambda: Response(self._timeout_s), *self._address, ssl=self._tls
                )
        except (OSError, UnicodeError) as error:
            raise RequestFailedError(f"no connection ({str(error) or 'timed out'})") from None
        try:
            start_line = f"{method} {self._base_path}{path} HTTP/1.1"
            head = [start_line, *self._headers, f"Content-Length: {len(body)}", "", ""]
            connection.write("\r\n".join(head).encode() + body)
            await response.check_status()
            yield response
        finally:
            connection.close()
