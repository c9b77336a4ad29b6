"""Names for prompt prefixes and for grammars that are the same in every process."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stanchion_shared.wire.images import ImageSpan
from stanchion_shared.wire.sequences import GrammarSpec

ROUTING_TOKENS = 16  # per hash, whatever a device's block size
_ROUTING_BYTES = ROUTING_TOKENS * struct.calcsize("<I")
_BLANK = hashlib.blake2b(digest_size=16)  # copying it is quicker than making one


class PrefixKey(NamedTuple):
    """All but the tokens that decides a prefix's values, and who may share them."""

    model: str
    salt: str = ""
    weights_id: str = ""  # empty until a worker is chosen
    adapter: str = ""  # its digest
    audio: str = ""  # likewise. An image decides only what follows it; see `with_images`

    def root_hash(self) -> bytes:
        """Without the weights: the index is by worker, and is asked before one is chosen."""
        root = _digest(_digest(self.model.encode()) + self.salt.encode())
        if self.adapter or self.audio:
            return _digest(root + f"{self.adapter}/{self.audio}".encode())
        return root


def media_digest(salt: str, data: bytes) -> str:
    """With the cache salt, so that nobody can time whether another key has sent the same file."""
    state = hashlib.sha256(_digest(salt.encode()))
    state.update(data)
    return state.hexdigest()


def with_images(token_ids: list[int], images: Sequence[ImageSpan]) -> list[int]:
    """The ids by which a prefix is cached: each image's first token holds its whole digest."""
    if not images:
        return token_ids
    marked = token_ids.copy()
    for image in images:
        marked[image.start] = 1 << 256 | int(image.digest, 16)
    return marked


def extend_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    return _digest(parent + _packed(token_ids))


def routing_hashes(key: PrefixKey, token_ids: Sequence[int]) -> list[bytes]:
    """One hash for each whole run of 16 tokens, or a single one for a prompt shorter than that."""
    parent = key.root_hash()
    packed, hashes = _packed(token_ids), []
    for end in range(_ROUTING_BYTES, len(packed) + 1, _ROUTING_BYTES):
        parent = _digest(parent + packed[end - _ROUTING_BYTES : end])
        hashes.append(parent)
    return hashes or [extend_hash(parent, token_ids)]


def grammar_key(spec: GrammarSpec, assets_id: str, xgrammar_version: str) -> str:
    """Names a compiled grammar. xgrammar itself would load one made for another vocabulary."""
    return hashlib.sha256(msgspec.msgpack.encode((spec, assets_id, xgrammar_version))).hexdigest()


def _packed(token_ids: Sequence[int]) -> bytes:
    layout = f"<{len(token_ids)}I"
    try:
        return struct.pack(layout, *token_ids)
    except struct.error:  # an image's digest, of which a hint needs only the end
        return struct.pack(layout, *(token_id & 0xFFFFFFFF for token_id in token_ids))


def _digest(data: bytes) -> bytes:
    state = _BLANK.copy()
    state.update(data)
    return state.digest()
