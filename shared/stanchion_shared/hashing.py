"""Names for prompt prefixes and for grammars that are the same in every process."""

import hashlib
import struct
from collections.abc import Sequence

import msgspec

from stanchion_shared.sequences import GrammarSpec

ROUTING_TOKENS = 16  # per hash, whatever a device's block size


def root_hash(model: str, cache_salt: str) -> bytes:
    return _digest(_digest(model.encode()) + cache_salt.encode())


def extend_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    return _digest(parent + struct.pack(f"<{len(token_ids)}I", *token_ids))


def routing_hashes(model: str, cache_salt: str, token_ids: Sequence[int]) -> list[bytes]:
    """One hash for each whole run of 16 tokens, or a single one for a prompt shorter than that."""
    parent = root_hash(model, cache_salt)
    hashes = []
    for end in range(ROUTING_TOKENS, len(token_ids) + 1, ROUTING_TOKENS):
        parent = extend_hash(parent, token_ids[end - ROUTING_TOKENS : end])
        hashes.append(parent)
    return hashes or [extend_hash(parent, token_ids)]


def grammar_key(spec: GrammarSpec, assets_id: str, xgrammar_version: str) -> str:
    """Names a compiled grammar. xgrammar itself would load one made for another vocabulary."""
    return hashlib.sha256(msgspec.msgpack.encode((spec, assets_id, xgrammar_version))).hexdigest()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
