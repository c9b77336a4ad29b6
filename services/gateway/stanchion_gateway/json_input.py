"""Reads JSON as clients really send it, within limits on what that may cost."""

import json
import re
from typing import Any

import msgspec

from stanchion_shared.errors import Problem, RequestError, bad_request

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE_ESCAPE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab].{2}\\ud)[c-f][0-9a-f]{2})",
    re.IGNORECASE,
)
# What a body costs goes by these and not by its bytes: an object may take a kilobyte and 20 us.
_MAX_CONTAINERS = 100_000
_MAX_STRINGS = 500_000
DEFAULT_MAX_VALUES = 4_000_000
SPLIT_BODY = "split the request, or start the server with a larger --max-body-bytes"


def parse_json(
    source: bytes | str,
    *,
    max_depth: int,
    max_values: int = DEFAULT_MAX_VALUES,
    param: str | None = None,
) -> Any:
    """Parses a body, or the JSON text in the field `param`. A lone surrogate becomes U+FFFD."""
    subject = param or "The request body"
    too_deep = bad_request(
        f"{subject} is nested more than {max_depth} levels deep; flatten it.",
        param=param,
        code="limit_exceeded",
    )
    try:
        source = _as_utf8(source)
        if excess := _excess(source, max_values):
            raise bad_request(f"{subject} has {excess}.", param=param, code="limit_exceeded")
        value = msgspec.json.decode(source := _without_lone_escapes(source))
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        message = f"{subject} is not valid Unicode at byte {error.start}; send it as UTF-8."
        raise bad_request(message, param=param, code="invalid_json") from None
    except msgspec.DecodeError as error:
        message = f"{subject} is not valid JSON: {_describe_fault(error, source)}."
        raise bad_request(message, param=param, code="invalid_json") from None
    if _is_deeper(value, max_depth):
        raise too_deep
    return value


def too_large(max_bytes: int, remedy: str = SPLIT_BODY) -> RequestError:
    message = f"The request body is larger than {max_bytes} bytes; {remedy}."
    return RequestError(Problem(413, "request_too_large", message))


def _as_utf8(source: bytes | str) -> bytes:
    if isinstance(source, bytes):
        source = source.decode(json.detect_encoding(source), "surrogatepass")
    try:
        return source.encode()
    except UnicodeEncodeError:  # it holds surrogates
        return source.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _excess(source: bytes, max_values: int) -> str | None:
    """What a text has too many of. They are counted in its bytes, before any is built."""
    if len(source) <= min(_MAX_CONTAINERS, max_values):
        return None
    unescaped = source.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    if unescaped.count(b'"') > 2 * _MAX_STRINGS:
        return f"more than {_MAX_STRINGS} strings; split it"
    syntax = b"".join(unescaped.split(b'"')[::2])
    if syntax.count(b",") >= max_values:
        return (
            f"more than {max_values} values; split it, or start the server with a larger "
            "--max-json-values"
        )
    if syntax.count(b"[") + syntax.count(b"{") > _MAX_CONTAINERS:
        return f"more than {_MAX_CONTAINERS} objects and arrays; split it"
    return None


def _without_lone_escapes(source: bytes) -> bytes:
    if not _SURROGATE_ESCAPE.search(source):
        return source
    # Escaped backslashes are set aside as a byte that UTF-8 never has, lest one begin an escape.
    mended = _LONE_SURROGATE_ESCAPE.sub(rb"\\ufffd", source.replace(b"\\\\", b"\xff\xff"))
    return mended.replace(b"\xff", b"\\")


def _describe_fault(error: msgspec.DecodeError, source: bytes | str) -> str:
    if not source.strip():
        return "it is empty"
    if not (position := re.search(r"\(byte (\d+)\)", str(error))):
        return str(error).replace("Input data was truncated", "it ends too soon")
    rest = (source.encode() if isinstance(source, str) else source)[int(position[1]) :]
    fault = str(error).removeprefix("JSON is malformed: ")
    return f"{fault}, at {rest[:16].decode(errors='ignore')!r}"


def _is_deeper(value: Any, max_depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True
