"""Finds stop strings in a text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """Holds back only what may still become a stop string, so work per piece is bounded."""

    def __init__(self, stops: Iterable[str], *, keep_match: bool = False) -> None:
        self._stops = sorted(stops)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._keep_match = keep_match
        self._held = ""
        self.match: str | None = None

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. After a `match`, it is the last."""
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        self._held = ""
        if may_stop:
            # A match must end in the new piece: an earlier one was passed over on purpose.
            num_old = len(text) - len(piece)
            starts = ((text.find(s, max(0, num_old - len(s) + 1)), s) for s in self._stops)
            if found := [(start, stop) for start, stop in starts if start >= 0]:
                start, self.match = min(found)
                return text[: start + len(self.match)] if self._keep_match else text[:start]
        for start, character in enumerate(text):
            if character in self._initials and self._begins_a_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        position = bisect_left(self._stops, text)
        return position < len(self._stops) and self._stops[position].startswith(text)
