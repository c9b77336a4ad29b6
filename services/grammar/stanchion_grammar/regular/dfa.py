"""Deterministic finite automata over code points."""

import graphlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from stanchion_grammar.regular.charset import ANY, NOTHING, CharSet

State = TypeVar("State", bound=Hashable)

MAX_STATES = 5000


class TooLargeError(Exception):
    """The automaton needs more states than are allowed."""


@dataclass(frozen=True)
class Dfa:
    """Starts in state 0. It is minimal, and numbered so that equal languages compare equal.

    Every state leads to an accepting one, so a grammar made from it has no dead end.
    """

    edges: tuple[tuple[tuple[CharSet, int], ...], ...]  # by state
    accepting: frozenset[int]

    def __bool__(self) -> bool:
        return bool(self.accepting)

    def __and__(self, other: "Dfa") -> "Dfa":
        return other if self == ANY_TEXT else _product(self, other, operator.and_)

    def __or__(self, other: "Dfa") -> "Dfa":
        return _product(self, other, operator.or_)

    def __sub__(self, other: "Dfa") -> "Dfa":
        return _product(self, other, operator.gt)

    def with_length(self, low: int, high: int | None) -> "Dfa":
        def moves(state: tuple[int, int]) -> Iterator[tuple[CharSet, tuple[int, int]]]:
            source, length = state
            if length != high:
                length = min(length + 1, low) if high is None else length + 1
                yield from ((chars, (target, length)) for chars, target in self.edges[source])

        return explore((0, 0), moves, lambda s: s[0] in self.accepting and s[1] >= low)

    def with_max_wait(self, max_run: int) -> "Dfa":
        """Keeps the texts that never take over `max_run` characters to reach an accepting state."""

        def moves(state: tuple[int, int]) -> Iterator[tuple[CharSet, tuple[int, int]]]:
            source, run = state
            for chars, target in self.edges[source] if run < max_run else ():
                yield chars, (target, 0 if target in self.accepting else run + 1)

        return explore((0, 0), moves, lambda state: state[0] in self.accepting)

    def longest_text(self) -> int | None:
        """None if there is no limit."""
        longest = self._longest_path(set(range(len(self.edges))))
        return None if longest is None else longest - 1

    def longest_wait(self) -> int | None:
        """The most characters that a text, once begun, can take to reach an accepting state."""
        entered = {target for edges in self.edges for _, target in edges}
        return self._longest_path(entered - self.accepting)

    def texts(self, limit: int) -> list[str] | None:
        """All that it accepts, or None if there are more than `limit`."""
        if self.longest_text() is None:
            return None
        found = list(itertools.islice(self._texts(0, ""), limit + 1))
        return found if len(found) <= limit else None

    def _texts(self, state: int, prefix: str) -> Iterator[str]:
        if state in self.accepting:
            yield prefix
        for chars, target in self.edges[state]:
            for char in chars:
                yield from self._texts(target, prefix + char)

    def _longest_path(self, states: set[int]) -> int | None:
        """How many of `states` a path that stays among them can visit."""
        graph = {s: [target for _, target in self.edges[s] if target in states] for s in states}
        counts: dict[int, int] = {}
        try:
            for state in graphlib.TopologicalSorter(graph).static_order():
                counts[state] = 1 + max((counts[target] for target in graph[state]), default=0)
        except graphlib.CycleError:
            return None
        return max(counts.values(), default=0)


NO_TEXT = Dfa(((),), frozenset())
ANY_TEXT = Dfa((((ANY, 0),),), frozenset({0}))


def explore(
    start: State,
    moves: Callable[[State], Iterable[tuple[CharSet, State]]],
    accepts: Callable[[State], bool],
    max_states: int = MAX_STATES,
) -> Dfa:
    """Builds the automaton of a state machine. The sets of one state's moves must not overlap."""
    states, numbers = [start], {start: 0}
    edges: list[dict[int, CharSet]] = []
    for state in states:
        row: dict[int, CharSet] = {}
        for chars, target in moves(state):
            if not chars:
                continue
            if (number := numbers.setdefault(target, len(states))) == len(states):
                states.append(target)
            row[number] = row[number] | chars if number in row else chars
        if len(states) > max_states:
            raise TooLargeError
        edges.append(row)
    return _minimise(edges, {number for number, state in enumerate(states) if accepts(state)})


def one_of(texts: Iterable[str]) -> Dfa:
    whole = set(texts)
    next_chars: dict[str, set[str]] = defaultdict(set)
    for text in whole:
        for index, char in enumerate(text):
            next_chars[text[:index]].add(char)

    def moves(prefix: str) -> Iterator[tuple[CharSet, str]]:
        return ((CharSet.of(char), prefix + char) for char in next_chars.get(prefix, ()))

    return explore("", moves, whole.__contains__)


_Pair = tuple[int | None, int | None]  # None: that automaton has already rejected the text


def _product(a: Dfa, b: Dfa, keeps: Callable[[bool, bool], bool]) -> Dfa:
    def moves(pair: _Pair) -> Iterator[tuple[CharSet, _Pair]]:
        for a_chars, a_target in _total_edges(a, pair[0]):
            for b_chars, b_target in _total_edges(b, pair[1]):
                is_a_alive, is_b_alive = a_target is not None, b_target is not None
                if keeps(is_a_alive, is_b_alive) or (is_a_alive and is_b_alive):
                    yield a_chars & b_chars, (a_target, b_target)

    start: _Pair = (0, 0)
    return explore(start, moves, lambda pair: keeps(pair[0] in a.accepting, pair[1] in b.accepting))


def _total_edges(dfa: Dfa, state: int | None) -> Iterator[tuple[CharSet, int | None]]:
    rest = ANY
    for chars, target in () if state is None else dfa.edges[state]:
        rest -= chars
        yield chars, target
    yield rest, None


def _minimise(edges: list[dict[int, CharSet]], accepting: set[int]) -> Dfa:
    sources: list[dict[int, CharSet]] = [{} for _ in edges]
    for source, row in enumerate(edges):
        for target, chars in row.items():
            sources[target][source] = chars
    live, stack = set(accepting), list(accepting)
    while stack:
        found = sources[stack.pop()].keys() - live
        live |= found
        stack += found
    if 0 not in live:
        return NO_TEXT

    block_of = _equivalence_classes(sources, [set(accepting), live - accepting])
    members, numbers = [0], {block_of[0]: 0}
    rows = []
    for state in members:
        merged: dict[int, CharSet] = {}
        for target, chars in sorted(edges[state].items(), key=lambda edge: edge[1]):
            if target in live:
                if (number := numbers.setdefault(block_of[target], len(members))) == len(members):
                    members.append(target)
                merged[number] = merged[number] | chars if number in merged else chars
        rows.append(tuple((chars, number) for number, chars in merged.items()))
    return Dfa(tuple(rows), frozenset(i for i, state in enumerate(members) if state in accepting))


def _equivalence_classes(
    sources: list[dict[int, CharSet]], blocks: list[set[int]]
) -> dict[int, int]:
    """Hopcroft's refinement, splitting by all characters at once."""
    block_of = {state: index for index, block in enumerate(blocks) for state in block}
    splitters = set(range(len(blocks)))
    while splitters:
        entering: dict[int, CharSet] = {}
        for target in blocks[splitters.pop()]:
            for source, chars in sources[target].items():
                entering[source] = entering.get(source, NOTHING) | chars
        groups: dict[int, dict[CharSet, set[int]]] = defaultdict(lambda: defaultdict(set))
        for source, chars in entering.items():
            groups[block_of[source]][chars].add(source)
        for index, by_chars in groups.items():
            pieces = [index]
            for group in by_chars.values():
                if len(group) < len(blocks[index]):
                    blocks[index] -= group
                    block_of.update(dict.fromkeys(group, len(blocks)))
                    pieces.append(len(blocks))
                    blocks.append(group)
            if index not in splitters:
                pieces.remove(max(pieces, key=lambda piece: len(blocks[piece])))
            splitters.update(pieces)
    return block_of
