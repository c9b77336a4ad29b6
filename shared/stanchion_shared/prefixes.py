"""How far two texts, or two runs of tokens, begin alike."""

from collections.abc import Sequence


def common_length(first: Sequence[object], second: Sequence[object], limit: int) -> int:
    """Of their common prefix, up to the limit. Slices compare far faster than single items."""
    low, high = 0, min(len(first), len(second), limit)
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
