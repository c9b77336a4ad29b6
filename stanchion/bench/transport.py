"""HTTP/1.1 with streamed responses, on asyncio and httptools.

httpx costs too much an event for a client that shares its cores with the server. aiohttp would
do, but wherever it is installed nats-py imports it, which slows the start of every service.
"""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import httptools

from stanchion.bench.replies import RequestFailedError, explain

_CONNECT_TIMEOUT_S = 30
_READ_BYTES = 2**16


class Response:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, reader: asyncio.StreamReader, timeout_s: float) -> None:
        self.status: int | None = None
        self._reader = reader
        self._timeout_s = timeout_s
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._ends_with_connection = True
        self._is_complete = False

    async def read_some(self) -> bytes:
        """Returns as much of the body as has come, and nothing only at its end."""
        while not self._parts and not self._is_complete:
            await self._receive()
        data = b"".join(self._parts)
        self._parts.clear()
        return data

    async def read_all(self) -> bytes:
        while not self._is_complete:
            await self._receive()
        return await self.read_some()

    async def check_status(self) -> None:
        while self.status is None:
            await self._receive()
        if self.status != 200:
            raise RequestFailedError(f"HTTP {self.status}: {explain(await self.read_all())}")

    def on_header(self, name: bytes, _: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_with_connection = False

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        self._is_complete = True

    async def _receive(self) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                data = await self._reader.read(_READ_BYTES)
            self._parser.feed_data(data)
        except TimeoutError:
            raise RequestFailedError(
                f"nothing came for {self._timeout_s:g} s; raise --timeout to wait longer"
            ) from None
        except OSError as error:
            raise RequestFailedError(f"the connection broke ({error})") from None
        except httptools.HttpParserError as error:
            raise RequestFailedError(f"the answer is not HTTP ({error})") from None
        if not data:
            if self.status is None or not self._ends_with_connection:
                raise RequestFailedError("the connection closed before the answer was complete")
            self._is_complete = True


class Transport:
    """Opens a connection for each request.

    A kept one can be closed by its server just as it is reused, and it holds one of llama.cpp's
    threads meanwhile.
    """

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = parts.hostname, parts.port or (443 if self._tls else 80)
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
                reader, writer = await asyncio.open_connection(*self._address, ssl=self._tls)
        except (OSError, UnicodeError) as error:
            raise RequestFailedError(f"no connection ({str(error) or 'timed out'})") from None
        try:
            start_line = f"{method} {self._base_path}{path} HTTP/1.1"
            head = [start_line, *self._headers, f"Content-Length: {len(body)}", "", ""]
            writer.write("\r\n".join(head).encode() + body)
            response = Response(reader, self._timeout_s)
            await response.check_status()
            yield response
        finally:
            writer.close()
