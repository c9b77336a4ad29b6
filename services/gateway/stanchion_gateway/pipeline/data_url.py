"""Reads a data URL as people's code writes one. Its media type is not believed, and so not read."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from stanchion_gateway.field_errors import bad_field

_SCHEME = re.compile(r"\s*data:", re.IGNORECASE)
_MAX_HEAD_CHARACTERS = 1024
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PIECE = 2**20  # decoding holds the GIL, and so the event loop


def is_data_url(url: str) -> bool:
    return _SCHEME.match(url) is not None


def read_data_url(url: str, param: str) -> bytes:
    """Call it off the event loop."""
    if (comma := url.find(",", 0, _MAX_HEAD_CHARACTERS)) < 0:
        raise bad_field(param, "has a data URL without a comma; write data:image/png;base64,...")
    payload = url[comma + 1 :].encode(errors="replace")
    if b"%" in payload:
        payload = _unquoted(payload)
        if "base64" not in url[:comma].lower():
            return payload
    digits = payload.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    digits += b"=" * (-len(digits) % 4)
    pieces = (digits[start : start + _PIECE] for start in range(0, len(digits), _PIECE))
    try:
        return b"".join([binascii.a2b_base64(piece, strict_mode=True) for piece in pieces])
    except binascii.Error:
        hint = "; it begins as Python prints bytes, so decode() them" * digits.startswith(b"b'")
        raise bad_field(param, f"has data that is not valid base64{hint}") from None


def _unquoted(payload: bytes) -> bytes:
    """In pieces, since the library takes some fifty bytes for each escape."""
    pieces, start = [], 0
    while start < len(payload):
        end = payload.find(b"%", start + _PIECE)
        end = len(payload) if end < 0 else end
        pieces.append(unquote_to_bytes(payload[start:end]))
        start = end
    return b"".join(pieces)
