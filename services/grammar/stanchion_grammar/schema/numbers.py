"""The automaton of the numbers that a branch allows.

Bounds and steps are scaled to whole numbers, so that no arithmetic here rounds.
"""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from stanchion_grammar.regular.charset import CharSet
from stanchion_grammar.regular.determinise import surely_matched
from stanchion_grammar.regular.dfa import NO_TEXT, Dfa, TooLargeError, explore, one_of
from stanchion_grammar.regular.syntax import parse
from stanchion_grammar.schema.branch import Branch
from stanchion_grammar.schema.validation import exact

# A limit on digits ends a number that a model would repeat for ever. These hold any 64-bit
# integer and any float that is written without an exponent.
_MAX_WHOLE_DIGITS = 20
_MAX_DECIMALS = 20
_FLOAT_DIGITS = 15  # so many survive being parsed as a float
_MAX_LISTED = 1000

_CHARS = {char: CharSet.of(char) for char in "0123456789.-"}
_MANTISSA = rf"[1-9](\.[0-9]{{1,{_MAX_DECIMALS}}})?[eE]"

_Bound = Fraction | None


def number_dfa(branch: Branch) -> Dfa:
    """Raises `TooLargeError` for a `multipleOf` with too many remainders to keep track of."""
    steps = [exact(step) for step in branch.all_of("multipleOf")]
    if "fraction" not in branch.kinds:
        steps.append(Fraction(1))
    step = None
    if steps:
        step = Fraction(
            math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
        )
    is_whole = step is not None and step.denominator == 1
    dfa = NO_TEXT
    for low, high in _intervals(branch, is_whole):
        dfa |= _between(low, high, step)
    if "integer" not in branch.kinds:
        dfa &= surely_matched(parse(r"-?[0-9]{1,9}\.[0-9]{0,5}[1-9]"))
    return dfa


def _intervals(branch: Branch, is_whole: bool) -> Iterator[tuple[_Bound, _Bound]]:
    """Both ends of each are included."""

    def bounds(keyword: str, exclusive: str, inward: int) -> Iterator[Fraction]:
        for part in branch.parts:
            if keyword in part:
                yield _inner(part[keyword], inward, part.get(exclusive) is True, is_whole)
            if not isinstance(part.get(exclusive, False), bool):
                yield _inner(part[exclusive], inward, True, is_whole)

    low = max(bounds("minimum", "exclusiveMinimum", 1), default=None)
    high = min(bounds("maximum", "exclusiveMaximum", -1), default=None)
    for hole in sorted(v for v in branch.excluded_values if type(v) in (int, float)):
        below, above = _inner(hole, -1, True, is_whole), _inner(hole, 1, True, is_whole)
        yield low, below if high is None else min(below, high)
        low = above if low is None else max(above, low)
    yield low, high


def _inner(bound: float, inward: int, is_exclusive: bool, is_whole: bool) -> Fraction:
    """The number nearest to `bound` that passes it, even once a client has read it as a float."""
    if is_whole or abs(bound) > sys.float_info.max:
        whole = math.ceil(bound) if inward > 0 else math.floor(bound)
        return Fraction(whole + inward * (is_exclusive and whole == bound))
    nearest = float(bound)
    while (nearest < bound if inward > 0 else nearest > bound) or (
        is_exclusive and nearest == bound
    ):
        nearest = math.nextafter(nearest, inward * math.inf)
    if math.isinf(nearest):
        return Fraction(bound) + inward
    return Fraction(nearest) if nearest.is_integer() else exact(nearest)


@lru_cache(maxsize=256)
def _between(low: _Bound, high: _Bound, step: Fraction | None) -> Dfa:
    if low is not None and high is not None and low > high:
        return NO_TEXT
    dfa = NO_TEXT
    if high is None or high >= 0:
        dfa |= _magnitudes("", max(low or Fraction(0), Fraction(0)), high, step)
    if low is None or low < 0:
        dfa |= _magnitudes("-", max(-(high or Fraction(0)), Fraction(0)), low and -low, step)
    return dfa


def _magnitudes(sign: str, low: Fraction, high: _Bound, step: Fraction | None) -> Dfa:
    if step is None:
        # More decimals only for a range that lies wholly below the last of the usual ones.
        num_decimals = _MAX_DECIMALS + (len(str(int(1 / high))) - 1 if high and high < 1e-9 else 0)
    else:
        num_decimals = next(n for n in range(400) if (step * 10**n).denominator == 1)
    scale = 10**num_decimals
    modulus = 1 if step is None else int(step * scale)
    first = max(math.ceil(low * scale), 1 if sign else 0)
    last = 10 ** max(_MAX_WHOLE_DIGITS, len(str(int(low))) + 1) * scale - 1
    if step is not None and num_decimals:
        last = 10**_FLOAT_DIGITS - 1
    if high is not None:
        last = min(last, math.floor(high * scale))
    if first > last:
        return NO_TEXT
    try:
        dfa = _multiples(sign, first, last, num_decimals, modulus)
    except TooLargeError:
        if (last - first) // modulus > _MAX_LISTED:
            raise
        multiples = range(first + -first % modulus, last + 1, modulus)
        return one_of(sign + _decimal(multiple, num_decimals) for multiple in multiples)
    return dfa if step is not None else dfa | _with_exponent(sign, low, high)


def _multiples(sign: str, first: int, last: int, num_decimals: int, modulus: int) -> Dfa:
    if num_decimals or modulus % 10:
        return _Digits(sign, first, last, num_decimals, modulus).to_dfa()
    # A round step such as 1000 needs no remainders for its zeros.
    zero = one_of(["0"] if first == 0 else [])
    first, last = max(-(-first // 10), 1), last // 10
    return (
        zero if first > last else zero | _times_ten(_multiples(sign, first, last, 0, modulus // 10))
    )


def _times_ten(dfa: Dfa) -> Dfa:
    """A state is one of `dfa`'s, if it can go on, and whether a multiple of ten was just read."""
    zero = _CHARS["0"]

    def moves(state: tuple[int | None, bool]) -> Iterator[tuple[CharSet, tuple[int | None, bool]]]:
        edges = () if state[0] is None else dfa.edges[state[0]]
        yield from ((chars - zero, (target, False)) for chars, target in edges)
        after_zero = next((target for chars, target in edges if "0" in chars), None)
        yield zero, (after_zero, state[0] in dfa.accepting)

    start: tuple[int | None, bool] = (0, False)
    return explore(start, moves, lambda state: state[1])


def _with_exponent(sign: str, low: Fraction, high: _Bound) -> Dfa:
    """Only where the mantissa alone is in range, or its first digit would commit to an exponent."""

    def is_in_range(exponent: int) -> bool:
        power = Fraction(10) ** exponent
        return low <= power and (high is None or 10 * power <= high)

    if not is_in_range(0):
        return NO_TEXT
    up, down = (
        "|".join(f"0?{n}" if n < 10 else str(n) for n in range(100) if is_in_range(direction * n))
        for direction in (1, -1)
    )
    return surely_matched(parse(rf"{sign}{_MANTISSA}(\+?({up})|-({down}))"))


def _decimal(scaled: int, num_decimals: int) -> str:
    whole, rest = divmod(scaled, 10**num_decimals)
    return f"{whole}.{rest:0{num_decimals}}".rstrip("0").rstrip(".")


class _Position(NamedTuple):
    num_whole_digits: int = 0  # -1 before the sign
    num_decimals: int | None = None  # None before the point
    is_zero: bool = False  # the whole part is "0", which no digit may follow
    versus_first: int = 0  # how the digits so far compare with as many of the bound's
    versus_last: int = 0
    remainder: int = 0


class _Digits:
    """Reads a decimal from the left. Scaled, it must be a multiple between `first` and `last`."""

    def __init__(self, sign: str, first: int, last: int, num_decimals: int, modulus: int) -> None:
        self._sign = sign
        self._num_decimals = num_decimals
        self._modulus = modulus
        self._first, self._last = (f"{bound:0{num_decimals + 1}}" for bound in (first, last))
        self._min_whole_digits = len(self._first) - num_decimals
        self._max_whole_digits = len(self._last) - num_decimals

    def to_dfa(self) -> Dfa:
        return explore(_Position(-len(self._sign)), self._moves, self._accepts)

    def _moves(self, at: _Position) -> Iterator[tuple[CharSet, _Position]]:
        if at.num_whole_digits < 0:
            yield _CHARS[self._sign], _Position()
            return
        if at.num_decimals is None:
            has_room = at.num_whole_digits < self._max_whole_digits and not at.is_zero
            if self._num_decimals and (after_point := self._read_point(at)):
                yield _CHARS["."], after_point
        else:
            has_room = at.num_decimals < self._num_decimals
        if has_room:
            yield from ((_CHARS[digit], self._read_digit(at, digit)) for digit in "0123456789")

    def _read_point(self, at: _Position) -> _Position | None:
        """Now that the length of the whole part is known, it overrules the digits."""
        if at.num_whole_digits < self._min_whole_digits:
            return None
        versus_first = 1 if at.num_whole_digits > self._min_whole_digits else at.versus_first
        versus_last = -1 if at.num_whole_digits < self._max_whole_digits else at.versus_last
        return _Position(0, 0, False, versus_first, versus_last, at.remainder)

    def _read_digit(self, at: _Position, digit: str) -> _Position:
        if at.num_decimals is None:
            index = at.num_whole_digits
            at = at._replace(num_whole_digits=index + 1, is_zero=(index, digit) == (0, "0"))
        else:
            index = at.num_decimals - self._num_decimals
            at = at._replace(num_decimals=at.num_decimals + 1)
        is_longer = index >= self._min_whole_digits
        return at._replace(
            versus_first=1 if is_longer else at.versus_first or _compare(digit, self._first[index]),
            versus_last=at.versus_last or _compare(digit, self._last[index]),
            remainder=(10 * at.remainder + int(digit)) % self._modulus,
        )

    def _accepts(self, at: _Position) -> bool:
        if at.num_decimals == 0:
            return False
        end = self._read_point(at) if at.num_decimals is None else at
        if end is None:
            return False
        for _ in range(self._num_decimals - (end.num_decimals or 0)):
            end = self._read_digit(end, "0")
        return end.versus_first >= 0 and end.versus_last <= 0 and end.remainder == 0


def _compare(a: str, b: str) -> int:
    return (a > b) - (a < b)
