"""Guesses a sequence's next tokens from an earlier place where its last tokens occurred.

A guess only decides which rows a step computes. Each token is still drawn as it would have been,
and the guess is kept as far as it agrees.
"""

from array import array
from itertools import cycle, islice

MIN_MATCH = 3
MAX_MATCH = 12
_MAX_DOUBT = 7
_ITEM_BYTES = array("I").itemsize


class PromptLookup:
    def __init__(self, min_match: int = MIN_MATCH, max_match: int = MAX_MATCH) -> None:
        self._min_match = min_match
        self._max_match = max_match
        self._history = bytearray()  # the tokens, packed, so that searching them runs in C
        self._source: int | None = None  # where the text that is being repeated goes on
        self._doubt = 0

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """The longer the match, the longer the guess; wrong guesses raise the bar."""
        num_known = len(self._history) // _ITEM_BYTES
        new_ids = token_ids[num_known:]
        self._history += array("I", new_ids).tobytes()

        source = self._source
        if source is not None and token_ids[source : source + len(new_ids)] == new_ids:
            source += len(new_ids)
        else:
            source = self._find(len(token_ids))
        self._source = source
        if source is None:
            return []

        num_matching = 0
        while (
            num_matching < min(source, self._max_match)
            and token_ids[source - num_matching - 1] == token_ids[-num_matching - 1]
        ):
            num_matching += 1
        reach = num_matching - self._min_match
        if num_matching == self._max_match:  # it may be longer still
            reach = max(reach, MAX_MATCH - MIN_MATCH)
        count = min(limit, reach + 1 - self._doubt)
        # Text that repeats at a short distance runs into the end, and goes round again.
        return list(islice(cycle(token_ids[source : source + limit]), max(count, 0)))

    def learn(self, num_guessed: int, num_right: int) -> None:
        if num_right:
            self._doubt = max(self._doubt - 1, 0)
        elif num_guessed:
            self._doubt = min(self._doubt + 1, _MAX_DOUBT)

    def _find(self, num_tokens: int) -> int | None:
        """The position after the latest earlier occurrence of the last few tokens."""
        if num_tokens <= self._min_match:
            return None
        suffix = self._history[-self._min_match * _ITEM_BYTES :]
        end = len(self._history) - _ITEM_BYTES
        while (offset := self._history.rfind(suffix, 0, end)) >= 0:
            if offset % _ITEM_BYTES == 0:
                return offset // _ITEM_BYTES + self._min_match
            end = offset + len(suffix) - 1
        return None
