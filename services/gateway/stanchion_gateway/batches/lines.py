"""Reads a batch's requests, however the file was saved, in pieces of any size.

A request is called a line, as in JSON Lines, even if it takes several or shares one.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import msgspec

from stanchion_gateway.batches.json_values import UNCLOSED_ARRAY, Value, ValueFinder
from stanchion_gateway.dispatch.adapter_pins import AdapterPins
from stanchion_gateway.json_input import DEFAULT_MAX_VALUES, parse_json
from stanchion_gateway.pipeline.stages import offload
from stanchion_gateway.protocols.adapter import INLINE_BYTES
from stanchion_gateway.protocols.registry import BATCH_PATHS, BY_PATH
from stanchion_shared.errors import RequestError, bad_request

ID_PREFIX = "batch_req_"

_MAX_DEPTH = 202  # the endpoint holds the body to its own, lower limit
_VALUES_AT_ONCE = 256
_UNDER_ANY_PREFIX = ("/score", "/rerank")  # as vLLM reads a batch

CustomId = str | int


@dataclass(frozen=True, slots=True)
class _Placed:
    number: int  # of the line in the file on which it starts
    place: int  # among the requests that start there

    @property
    def key(self) -> int:
        """Unique in its file."""
        return self.number + (self.place << 32)

    @property
    def name(self) -> str:
        line = f"Line {self.number}"
        return f"Request {self.place + 1} of {line.lower()}" if self.place else line


@dataclass(frozen=True, slots=True)
class RequestLine(_Placed):
    custom_id: CustomId
    url: str
    body: bytes
    model: object
    pins: AdapterPins | None = None  # those of its batch

    @property
    def id(self) -> str:
        """The same wherever in a file the request stands, and in any encoding."""
        return _result_id(self.custom_id, self.url, self.body)

    @property
    def names_model(self) -> bool:
        return self.model not in (None, "")

    def addressed_to(self, model: str) -> "RequestLine":
        fields = msgspec.json.decode(self.body, type=dict[str, msgspec.Raw])
        return replace(self, body=msgspec.json.encode({**fields, "model": model}), model=model)


@dataclass(frozen=True, slots=True)
class BrokenLine(_Placed):
    custom_id: CustomId | None
    code: str
    message: str

    @property
    def id(self) -> str:
        return _result_id(self.custom_id, self.message)


Line = RequestLine | BrokenLine


async def split_lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[Value]:
    """Raises `UnreadableFileError` if the file as a whole is something else."""
    finder = ValueFinder()
    async for chunk in chunks:
        async for value in _off_the_loop(finder.feed(chunk)):
            yield value
    async for value in _off_the_loop(finder.feed(b"", is_last=True)):
        yield value


async def read_lines(
    chunks: AsyncIterable[bytes], endpoint: str | None = None, max_values: int = DEFAULT_MAX_VALUES
) -> AsyncIterator[Line]:
    """With an `endpoint`, every line must be for it, under any of its paths."""
    firsts: dict[bytes, int] = {}  # keys, by a digest of the custom_id, which may be long
    async for value in split_lines(chunks):
        parse = partial(_parse, value, endpoint, max_values)
        line = await offload(parse, len(value.text) > INLINE_BYTES)
        if line.custom_id is not None:
            digest = hashlib.blake2b(repr(line.custom_id).encode(), digest_size=15).digest()
            if (first := firsts.setdefault(digest, line.key)) != line.key:
                place, number = divmod(first, 1 << 32)
                other = _Placed(number, place).name.lower()
                message = f"{line.name} repeats the custom_id of {other}; make it unique."
                line = BrokenLine(line.number, line.place, None, "duplicate_custom_id", message)
        yield line


async def _off_the_loop(values: Iterator[Value]) -> AsyncIterator[Value]:
    """Any piece may end a line that holds the whole file."""
    while True:
        some = await asyncio.to_thread(list, islice(values, _VALUES_AT_ONCE))
        for value in some:
            yield value
        if len(some) < _VALUES_AT_ONCE:
            return


def _parse(value: Value, endpoint: str | None, max_values: int) -> Line:
    name, custom_id = _Placed(value.line, value.place).name, None
    try:
        if value.text == UNCLOSED_ARRAY:
            message = f"The array is not closed after line {value.line}; the file may be cut short."
            raise bad_request(message, code="invalid_json")
        fields = parse_json(value.text, max_depth=_MAX_DEPTH, max_values=max_values, param=name)
        if not isinstance(fields, dict):
            raise bad_request(f"{name} must be one JSON object, with custom_id, url and body.")
        if type(fields.get("custom_id")) not in (str, int) or fields["custom_id"] == "":
            raise bad_request(f"{name} needs a custom_id that is a string or an integer.")
        custom_id = fields["custom_id"]
        if str(fields.get("method") or "POST").upper() != "POST":
            raise bad_request(f"{name} must have the method POST.")
        allowed = BY_PATH[endpoint].paths if endpoint else BATCH_PATHS
        if (url := _path(fields.get("url") or endpoint)) not in allowed:
            raise bad_request(f"{name} must have the url {' or '.join(allowed)}.")
        if not isinstance(body := fields.get("body"), dict):
            raise bad_request(f"{name} needs a body that is a JSON object.")
    except RequestError as error:
        problem = error.problem
        return BrokenLine(value.line, value.place, custom_id, problem.code, problem.message)
    body.pop("stream", None)  # a result is one line
    if body.get("background") is True:  # and holds the answer, not the promise of one
        del body["background"]
    text = msgspec.json.encode(body)
    return RequestLine(value.line, value.place, fields["custom_id"], url, text, body.get("model"))


def _path(url: object) -> str:
    """Of the route that serves `url`, or empty."""
    if not isinstance(url, str):
        return ""
    return url if url in BATCH_PATHS else next(filter(url.endswith, _UNDER_ANY_PREFIX), "")


def _result_id(custom_id: CustomId | None, *parts: object) -> str:
    # MessagePack has no integers beyond 64 bits.
    packable = [str(custom_id)] if isinstance(custom_id, int) else custom_id
    return ID_PREFIX + hashlib.sha256(msgspec.msgpack.encode((packable, *parts))).hexdigest()[:32]
