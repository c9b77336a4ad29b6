"""Turns tokens into text as they arrive."""

from codecs import utf_8_decode
from collections.abc import Sequence


class Detokenizer:
    """A character that spans tokens comes out whole, with its last token."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._partial = b""

    def feed(self, token_id: int) -> str:
        data = self._partial + self._token_bytes[token_id]
        text, num_used = utf_8_decode(data, "replace", False)
        self._partial = data[num_used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
