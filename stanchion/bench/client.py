"""Sends requests to one server."""

import time
from collections.abc import AsyncGenerator, Callable

import msgspec

from stanchion.bench.payloads import Request
from stanchion.bench.reply_reader import Reply, ReplyReader, RequestFailedError
from stanchion.bench.settings import Target
from stanchion.bench.transport import Transport
from stanchion_shared.errors import StartupError


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


async def find_model(transport: Transport, target: Target) -> str:
    url = f"{target.url}/v1/models"
    try:
        async with transport.request("GET", "/v1/models") as response:
            models = msgspec.json.decode(await response.read_all(), type=_ModelList).data
    except (RequestFailedError, msgspec.DecodeError) as error:
        raise StartupError(
            f"Cannot read {url}: {error}; check the URL, --api-key, and that the server is ready"
        ) from None
    if not models:
        raise StartupError(f"{url} lists no model; wait until the server has loaded one")
    return models[0].id


class Client:
    def __init__(
        self, transport: Transport, target: Target, model: str, on_reply: Callable[[], None]
    ) -> None:
        self.target = target
        self.model = model
        self._transport = transport
        self._on_reply = on_reply

    async def send(self, request: Request) -> Reply:
        reader = ReplyReader(time.perf_counter())
        async for _ in self._stream(request, reader):
            pass
        reply = reader.finish()
        _check_work_done(request, reply)
        self._on_reply()
        return reply

    def follow(self, request: Request) -> AsyncGenerator[float, None]:
        """Yields the time of each arrival. Closing the generator abandons the request."""
        return self._stream(request, ReplyReader(time.perf_counter()))

    async def _stream(self, request: Request, reader: ReplyReader) -> AsyncGenerator[float, None]:
        body = msgspec.json.encode({"model": self.model} | request.fields)
        async with self._transport.request("POST", request.path, body) as response:
            while data := await response.read_some():
                now = time.perf_counter()
                if reader.feed(data, now):
                    yield now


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
