"""Divides a window's tokens at their timestamps, and decides where the next window starts.

Whisper writes `<0.00> text <4.20><4.20> text <9.00>`. A pair parts two segments. What follows the
last pair may run past the window, and is heard again in the next, unless one timestamp closes it.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

_MIN_SHARED = 2  # tokens in a row, by which two tellings are aligned
_MAX_UNSHARED = 8


class Span(NamedTuple):
    """Times count timestamps from the window's start."""

    tokens: slice
    start: int
    end: int | None  # None: with the window


class Division(NamedTuple):
    spans: list[Span]
    resumes_at: int | None  # None: all of the window has been heard


def num_settled(token_ids: Sequence[int], zero_id: int) -> int:
    """How many of an unfinished window's tokens are kept, whatever follows."""
    return max(_seams(token_ids, zero_id), default=len(token_ids))


def divide(
    token_ids: Sequence[int], zero_id: int, *, is_cut: bool = False, must_finish: bool = False
) -> Division:
    """`zero_id` is the timestamp of 0 s. `is_cut` means that the model had more to say."""
    seams, count = _seams(token_ids, zero_id), len(token_ids)
    is_closed = count > 1 and token_ids[-2] < zero_id <= token_ids[-1]
    if not seams:
        last = next((i - zero_id for i in reversed(token_ids) if i >= zero_id), 0)
        end = None if is_cut and not is_closed else last or None
        resumes_at = end if is_cut and not must_finish else None
        return Division([Span(slice(0, count), 0, end)], resumes_at)
    is_whole = must_finish or token_ids[seams[-1] - 1] == zero_id  # or no window would follow
    spans = []
    for first, stop in pairwise([0, *seams, *[count] * (is_closed or is_whole)]):
        start, end = (token_ids[i] - zero_id for i in (first, stop - 1))
        spans.append(Span(slice(first, stop), max(start, 0), end if end >= 0 else None))
    return Division(spans, None if is_whole or (is_closed and not is_cut) else spans[-1].end)


def untold_start(told: Sequence[int], retold: Sequence[int]) -> int | None:
    """Where a second telling passes the end of the first. None if they have parted long before."""
    blocks = SequenceMatcher(None, told, retold, autojunk=False).get_matching_blocks()
    shared = [block for block in blocks if block.size >= min(len(told), _MIN_SHARED)]
    if not shared or len(told) - shared[-1].a - shared[-1].size > _MAX_UNSHARED:
        return None
    return shared[-1].b + len(told) - shared[-1].a


def _seams(token_ids: Sequence[int], zero_id: int) -> list[int]:
    return [i for i, pair in enumerate(pairwise(token_ids), 1) if min(pair) >= zero_id]
