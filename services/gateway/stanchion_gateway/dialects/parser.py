"""Splits an answer into thinking, content and tool calls while it is being written.

Calls are written under a grammar, so their syntax is known to be right and only has to be cut up.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from os.path import commonprefix

from stanchion_gateway.dialects.dialect import CallFormat
from stanchion_gateway.dialects.layout import Layout

_JSON_SYNTAX = re.compile(r'[\\"{}\[\]]')
_MAX_HELD_WHITESPACE = 16


@dataclass(slots=True)
class CallPiece:
    """Part of a call. The first piece of each has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Pieces:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


# A state consumes what it can of the pending text, and says whether the next may go on at once.
_State = Callable[[Pieces], bool]


class AnswerParser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._marks = layout.reasoning
        self._openings = layout.openings
        self._pending = ""
        self._is_last = False
        self._arguments = _JsonScanner()
        self._num_calls = 0
        self._state: _State = {
            "none": self._answer_start,
            "open": self._thinking_start,
            "optional": self._maybe_thinking,
        }[layout.thinking]

    def feed(self, text: str, *, is_last: bool = False) -> Pieces:
        self._pending += text
        self._is_last = is_last
        pieces = Pieces()
        while self._pending and self._state(pieces):
            pass
        return pieces

    def _maybe_thinking(self, _: Pieces) -> bool:
        if self._pending.startswith(self._marks.start):
            self._take(len(self._marks.start))
            return self._enter(self._thinking_start)
        return not self._may_become([self._marks.start]) and self._enter(self._answer_start)

    def _thinking_start(self, _: Pieces) -> bool:
        self._pending = self._pending.removeprefix("\n")
        return self._enter(self._thinking)

    def _thinking(self, pieces: Pieces) -> bool:
        text, marker = self._take_until([self._marks.end])
        pieces.reasoning += text
        return marker is not None and self._enter(self._after_thinking)

    def _after_thinking(self, _: Pieces) -> bool:
        if self._may_become([self._marks.after]) and self._pending != self._marks.after:
            return False
        written = commonprefix([self._pending, self._marks.after])  # noqa: RUF071 (no paths)
        self._take(len(written))
        return self._enter(self._answer_start)

    def _answer_start(self, _: Pieces) -> bool:
        if self._layout.has_free_text:
            return self._enter(self._free_text if self._openings else self._content)
        for trigger in self._openings:
            if self._pending.startswith(trigger):
                self._take(len(trigger))
                return self._begin_calls(trigger)
        if self._layout.content is None:  # only calls can follow, even if cut short here
            return False
        if self._may_become(self._openings):
            return False
        self._take(len(next(filter(self._pending.startswith, self._layout.false_starts), "")))
        return self._enter(self._content)

    def _content(self, pieces: Pieces) -> bool:
        pieces.content += self._take(len(self._pending))
        return False

    def _free_text(self, pieces: Pieces) -> bool:
        text, trigger = self._take_until(self._openings)
        pieces.content += text
        return trigger is not None and self._begin_calls(trigger)

    def _begin_calls(self, trigger: str) -> bool:
        return self._enter(partial(self._before_name, self._openings[trigger]))

    def _before_name(self, expected: str, _: Pieces) -> bool:
        """Skips an opening or a separator. The format's closing is neither, and stays unread."""
        if not self._pending.startswith(expected):
            return False
        self._take(len(expected))
        return self._enter(self._name)

    def _name(self, pieces: Pieces) -> bool:
        name, infix, rest = self._pending.partition(self._format.infix)
        if not infix:
            return False
        self._pending = rest
        pieces.calls.append(CallPiece(self._num_calls, "", self._format.new_call_id(), name))
        self._num_calls += 1
        return self._enter(self._in_arguments)

    def _in_arguments(self, pieces: Pieces) -> bool:
        end = self._arguments.find_end(self._pending)
        text = self._take(len(self._pending) if end is None else end)
        pieces.calls.append(CallPiece(self._num_calls - 1, text))
        return end is not None and self._enter(partial(self._before_name, self._format.separator))

    @property
    def _format(self) -> CallFormat:
        assert self._layout.calls is not None
        return self._layout.calls.format

    def _enter(self, state: _State) -> bool:
        self._state = state
        return True

    def _take(self, length: int) -> str:
        taken, self._pending = self._pending[:length], self._pending[length:]
        return taken

    def _may_become(self, markers: Iterable[str]) -> bool:
        return not self._is_last and any(marker.startswith(self._pending) for marker in markers)

    def _take_until(self, markers: Iterable[str]) -> tuple[str, str | None]:
        """Takes the text before the first marker, and the marker if it has come.

        Whitespace just before a marker belongs to the format. It is held back with whatever may
        be the start of one, but only so much of it, so that a long run cannot be rescanned.
        """
        pending = self._pending
        if found := [(pending.find(marker), marker) for marker in markers if marker in pending]:
            start, marker = min(found)
            self._take(start + len(marker))
            return pending[: _before_whitespace(pending, start)], marker
        if self._is_last:
            return self._take(len(pending)), None
        start = min(_partial_match_start(pending, marker) for marker in markers)
        return self._take(_before_whitespace(pending, start)), None


def _before_whitespace(text: str, end: int) -> int:
    return max(len(text[:end].rstrip()), end - _MAX_HELD_WHITESPACE)


def _partial_match_start(text: str, marker: str) -> int:
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class _JsonScanner:
    """Finds where a well-formed JSON object ends. It is then ready for the next."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._escaped_at = -1  # the position, in the next piece, that a backslash has claimed

    def find_end(self, piece: str) -> int | None:
        escaped_at, self._escaped_at = self._escaped_at, -1
        for match in _JSON_SYNTAX.finditer(piece):
            character = match[0]
            if match.start() == escaped_at:
                continue
            if character == "\\":
                escaped_at = match.end()
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                self._depth += 1 if character in "{[" else -1
                if self._depth == 0:
                    return match.end()
        self._escaped_at = escaped_at - len(piece)
        return None
