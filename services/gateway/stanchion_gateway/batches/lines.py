"""Reads a batch's input, however it was saved, in pieces of any size."""

import asyncio
import codecs
import hashlib
import json
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, replace

import msgspec

from stanchion_gateway.text.json_input import parse_json
from stanchion_shared.errors import RequestError, bad_request

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
ID_PREFIX = "batch_req_"

_MAX_DEPTH = 202  # the route holds the body to its own, lower limit
_INLINE_BYTES = 2**16  # a shorter line is read faster than a thread is woken
_PADDING = b" \t\0\x1a"  # with what old editors leave at the end of a file


@dataclass(frozen=True, slots=True)
class RequestLine:
    number: int
    custom_id: str
    url: str
    body: bytes
    model: object

    @property
    def id(self) -> str:
        """The same wherever in a file the request stands, and in any encoding."""
        return _result_id(self.custom_id, self.url, self.body)

    def addressed_to(self, model: str) -> "RequestLine":
        fields = msgspec.json.decode(self.body, type=dict[str, msgspec.Raw])
        return replace(self, body=msgspec.json.encode({**fields, "model": model}), model=model)


@dataclass(frozen=True, slots=True)
class BrokenLine:
    number: int
    custom_id: str | None
    code: str
    message: str

    @property
    def id(self) -> str:
        return _result_id(self.custom_id, self.message)


Line = RequestLine | BrokenLine


async def split_lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[tuple[int, bytes]]:
    """The lines that are not blank, in UTF-8, numbered as an editor numbers them."""
    number, parts, follows_return = 0, [], False
    async for chunk in _as_utf8(chunks):
        pieces = chunk.splitlines(keepends=True)
        if follows_return and pieces and pieces[0] == b"\n":  # a CRLF that was cut in two
            del pieces[0]
        follows_return = chunk.endswith(b"\r") if chunk else follows_return
        for piece in pieces:
            parts.append(piece)
            if piece.endswith((b"\n", b"\r")):
                number += 1
                # Files that were joined end to end have a byte-order mark at each seam.
                text = b"".join(parts).removeprefix(codecs.BOM_UTF8).strip(_PADDING + b"\r\n")
                parts.clear()
                if text:
                    yield number, text


async def read_lines(
    chunks: AsyncIterable[bytes], endpoint: str | None = None
) -> AsyncIterator[Line]:
    """With an `endpoint`, every line must be for it."""
    first_lines: dict[bytes, int] = {}  # by a digest of the custom_id, which may be long
    async for number, text in split_lines(chunks):
        if len(text) <= _INLINE_BYTES:
            line = _parse(number, text, endpoint)
        else:
            line = await asyncio.to_thread(_parse, number, text, endpoint)
        if line.custom_id is not None:
            digest = hashlib.blake2b(line.custom_id.encode(), digest_size=15).digest()
            if (first := first_lines.setdefault(digest, number)) != number:
                message = f"Line {number} repeats the custom_id of line {first}; make it unique."
                line = BrokenLine(number, None, "duplicate_custom_id", message)
        yield line


async def _as_utf8(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Ends with a newline. Bad UTF-8 is passed on, so that the line that has it is blamed."""
    rest, head = aiter(chunks), b""
    while len(head) < 4 and (chunk := await anext(rest, None)) is not None:
        head += chunk
    encoding = json.detect_encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)("replace")

    def convert(data: bytes) -> bytes:
        return data if encoding.startswith("utf-8") else decoder.decode(data).encode()

    yield convert(head)
    async for chunk in rest:
        yield convert(chunk)
    yield decoder.decode(b"", final=True).encode() + b"\n"


def _parse(number: int, text: bytes, endpoint: str | None) -> Line:
    name, custom_id = f"Line {number}", None
    try:
        fields = parse_json(text, max_depth=_MAX_DEPTH, param=name)
        if not isinstance(fields, dict):
            raise bad_request(f"{name} must be one JSON object, with custom_id, url and body.")
        if not isinstance(fields.get("custom_id"), str) or not fields["custom_id"]:
            raise bad_request(f"{name} needs a custom_id that is a string and not empty.")
        custom_id = fields["custom_id"]
        if str(fields.get("method") or "POST").upper() != "POST":
            raise bad_request(f"{name} must have the method POST.")
        url, allowed = fields.get("url") or endpoint, (endpoint,) if endpoint else ENDPOINTS
        if url is None or url not in allowed:
            raise bad_request(f"{name} must have the url {' or '.join(allowed)}.")
        if not isinstance(body := fields.get("body"), dict):
            raise bad_request(f"{name} needs a body that is a JSON object.")
    except RequestError as error:
        return BrokenLine(number, custom_id, error.problem.code, error.problem.message)
    body.pop("stream", None)  # a result is one line
    return RequestLine(
        number, fields["custom_id"], url, msgspec.json.encode(body), body.get("model")
    )


def _result_id(*parts: object) -> str:
    return ID_PREFIX + hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]
