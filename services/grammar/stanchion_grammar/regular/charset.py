"""Sets of Unicode code points."""

import bisect
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

END = 0x110000


@dataclass(frozen=True, slots=True, order=True)
class CharSet:
    bounds: tuple[int, ...] = ()  # ascending: where each run of members starts, and where it stops

    @staticmethod
    def of(chars: str) -> "CharSet":
        return CharSet.from_ranges((ord(char), ord(char)) for char in chars)

    @staticmethod
    def between(first: str, last: str) -> "CharSet":
        return CharSet.from_ranges([(ord(first), ord(last))])

    @staticmethod
    def from_ranges(ranges: Iterable[tuple[int, int]]) -> "CharSet":
        """Each range includes its last code point."""
        bounds: list[int] = []
        for first, last in sorted(ranges):
            if bounds and first <= bounds[-1]:
                bounds[-1] = max(bounds[-1], last + 1)
            else:
                bounds += first, last + 1
        return CharSet(tuple(bounds))

    def ranges(self) -> Iterator[tuple[int, int]]:
        return zip(self.bounds[::2], (stop - 1 for stop in self.bounds[1::2]), strict=True)

    def __contains__(self, char: str) -> bool:
        return bisect.bisect_right(self.bounds, ord(char)) % 2 == 1

    def __iter__(self) -> Iterator[str]:
        return (chr(code) for first, last in self.ranges() for code in range(first, last + 1))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __or__(self, other: "CharSet") -> "CharSet":
        return _combine(self, other, operator.or_)

    def __and__(self, other: "CharSet") -> "CharSet":
        return _combine(self, other, operator.and_)

    def __sub__(self, other: "CharSet") -> "CharSet":
        return _combine(self, other, operator.gt)


NOTHING = CharSet()
# Without the surrogates, which UTF-8 cannot encode.
ANY = CharSet((0, 0xD800, 0xE000, END))


@lru_cache(maxsize=1024)
def partition(sets: frozenset[CharSet]) -> list[CharSet]:
    """Splits `ANY` into the fewest parts that lie wholly inside or outside each of `sets`."""
    parts = [ANY]
    for chars in sorted(sets):
        parts = [piece for part in parts for piece in (part & chars, part - chars) if piece]
    return parts


@lru_cache(maxsize=1 << 14)
def _combine(a: CharSet, b: CharSet, keeps: Callable[[bool, bool], bool]) -> CharSet:
    bounds: list[int] = []
    for point in sorted({*a.bounds, *b.bounds}):
        in_a = bisect.bisect_right(a.bounds, point) % 2 == 1
        in_b = bisect.bisect_right(b.bounds, point) % 2 == 1
        if keeps(in_a, in_b) != len(bounds) % 2:
            bounds.append(point)
    return CharSet(tuple(bounds))
