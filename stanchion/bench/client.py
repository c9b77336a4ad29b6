"""Sends requests to one server."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from stanchion.bench.payloads import Request
from stanchion.bench.reply_reader import Reply, ReplyReader, RequestFailedError, error_message
from stanchion.bench.report import Server
from stanchion.bench.settings import BenchSettings, Target
from stanchion_shared.errors import StartupError

_CONNECT_TIMEOUT_S = 30
_CHECKS_PER_TIMEOUT = 20


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


def open_session(settings: BenchSettings) -> aiohttp.ClientSession:
    headers = {
        "Content-Type": "application/json",
        "Accept-Encoding": "identity",  # compression would hold tokens back
    }
    if settings.api_key:
        if not (key := settings.api_key.get_secret_value().strip()).isprintable():
            raise StartupError("--api-key holds a line break or another unprintable character")
        headers["Authorization"] = f"Bearer {key}"
    return aiohttp.ClientSession(
        # A kept connection can be closed by its server just as it is reused, and it holds one of
        # llama.cpp's threads meanwhile.
        connector=aiohttp.TCPConnector(force_close=True, limit=0),
        headers=headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_S),
    )


async def connect(session: aiohttp.ClientSession, target: Target, timeout_s: float) -> "Client":
    url = f"{target.url}/v1/models"
    try:
        async with _request(session, url, timeout_s) as body:
            models = msgspec.json.decode(await body.read(), type=_ModelList).data
    except (RequestFailedError, msgspec.DecodeError) as error:
        raise StartupError(
            f"Cannot read {url}: {error}; check the URL, --api-key, and that the server is ready"
        ) from None
    if not models:
        raise StartupError(f"{url} lists no model; wait until the server has loaded one")
    return Client(session, Server(target.name, target.url, models[0].id), timeout_s)


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    server: Server
    timeout_s: float
    on_reply: Callable[[], object] = lambda: None

    async def send(self, request: Request) -> Reply:
        reader = ReplyReader(time.perf_counter())
        async for _ in self._stream(request, reader):
            pass
        reply = reader.finish()
        _check_work_done(request, reply)
        self.on_reply()
        return reply

    def stream(self, request: Request) -> AsyncGenerator[float, None]:
        """Yields the time of each arrival. Closing the generator abandons the request."""
        return self._stream(request, ReplyReader(time.perf_counter()))

    async def _stream(self, request: Request, reader: ReplyReader) -> AsyncGenerator[float, None]:
        url = self.server.url + request.path
        payload = msgspec.json.encode({"model": self.server.model} | request.fields)
        async with _request(self.session, url, self.timeout_s, payload) as body:
            while data := await body.readany():
                now = time.perf_counter()
                if reader.feed(data, now):
                    yield now


@contextlib.asynccontextmanager
async def _request(
    session: aiohttp.ClientSession, url: str, timeout_s: float, payload: bytes | None = None
) -> AsyncIterator[aiohttp.StreamReader]:
    method = "GET" if payload is None else "POST"
    try:
        async with asyncio.timeout(timeout_s):
            response = await session.request(method, url, data=payload, allow_redirects=False)
            if response.status != 200:
                reason = error_message(await response.read())
                raise RequestFailedError(f"HTTP {response.status}: {reason}")
        watchdog = asyncio.create_task(_fail_on_silence(response.content, timeout_s))
        try:
            yield response.content
        finally:
            watchdog.cancel()
            response.close()
    except (aiohttp.ClientError, HttpProcessingError, TimeoutError, UnicodeError) as error:
        raise RequestFailedError(_describe(error, timeout_s)) from None


async def _fail_on_silence(body: aiohttp.StreamReader, timeout_s: float) -> None:
    """aiohttp's own timeout sets a timer for each read, and never fires after a malformed chunk."""
    num_silent_checks = 0
    while num_silent_checks < _CHECKS_PER_TIMEOUT:
        num_bytes = body.total_bytes
        await asyncio.sleep(timeout_s / _CHECKS_PER_TIMEOUT)
        num_silent_checks = num_silent_checks + 1 if body.total_bytes == num_bytes else 0
    body.set_exception(TimeoutError())


def _describe(error: Exception, timeout_s: float) -> str:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return "no connection (timed out)"
        case aiohttp.ClientConnectorError():
            return f"no connection ({error.os_error})"
        case aiohttp.InvalidURL() | UnicodeError():
            return f"no connection ({error})"
        case TimeoutError():
            return f"nothing came for {timeout_s:g} s; raise --timeout to wait longer"
        case aiohttp.ClientResponseError() | HttpProcessingError():
            return f"the answer is not HTTP ({error_message(error.message.encode())})"
        case _:
            return "the connection closed before the answer was complete"


def _check_work_done(request: Request, reply: Reply) -> None:
    if reply.num_prompt_tokens < request.min_prompt_tokens:
        raise RequestFailedError(
            f"the server read {reply.num_prompt_tokens} of {request.min_prompt_tokens} prompt "
            "tokens; give it a longer context"
        )
    if reply.num_output_tokens < request.min_output_tokens:
        raise RequestFailedError(
            f"the server wrote {reply.num_output_tokens} of {request.min_output_tokens} tokens; "
            "it must honour ignore_eos and have a long enough context"
        )
