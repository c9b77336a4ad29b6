"""Token masks in xgrammar's layout."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stanchion_worker.plan import TokenMask

_BITS = (1 << np.arange(8)).astype(np.uint8)


@dataclass(frozen=True, slots=True)
class CallChoice:
    """Two masks for a token at which the model may either call a tool or answer."""

    free: TokenMask  # all that would show what it means to do, which whitespace does not
    answer: TokenMask  # what the grammar allows, less what leads to a call


@dataclass(frozen=True, slots=True)
class Masks:
    """What a grammar allows for the next token, and then after each token of a draft."""

    rows: list[TokenMask]
    draft_ids: list[int]
    # The last row is for the last token that `max_tokens` allows, and whichever token is drawn
    # from it completes the grammar.
    completes: bool = False
    cpu_s: float = 0.0
    call_choices: dict[int, CallChoice] = field(default_factory=dict)  # by index into `rows`


def pack(is_allowed: NDArray[np.bool_]) -> TokenMask:
    if num_missing := -len(is_allowed) % 32:
        is_allowed = np.pad(is_allowed, (0, num_missing))
    return np.packbits(is_allowed, bitorder="little").view(np.int32)


def unpack(mask: TokenMask, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def allow_all_but(banned_ids: Iterable[int], num_tokens: int, vocab_size: int) -> TokenMask:
    """Also bans the padding: ids from `num_tokens` up to the width of the logits."""
    is_allowed = np.arange(vocab_size) < num_tokens
    is_allowed[list(banned_ids)] = False
    return pack(is_allowed)


def allowed_among(mask: TokenMask, token_ids: NDArray[np.int_]) -> NDArray[np.int_]:
    bits: NDArray[np.uint8] = mask.view(np.uint8)[token_ids >> 3] & _BITS[token_ids & 7]
    return token_ids[bits.astype(np.bool_)]
