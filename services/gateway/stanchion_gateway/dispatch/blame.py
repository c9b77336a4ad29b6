"""Counts the workers that died under a request, whichever of its sequences each one held."""

from collections.abc import Iterable

_CRASHES_TO_SUSPECT = 2
_CRASHES_TO_QUARANTINE = _CRASHES_TO_SUSPECT + 2  # two alone: one could be an operator's doing


class Blame:
    """A crash counts until every sequence that was under it has gained a token or ended."""

    def __init__(self) -> None:
        self._crashes: list[set[str]] = []  # of sequence ids

    def add(self, sequence_ids: Iterable[str]) -> None:
        self._crashes.append(set(sequence_ids))

    def clear(self, sequence_id: str) -> None:
        if self._crashes:
            for crash in self._crashes:
                crash.discard(sequence_id)
            self._crashes = [crash for crash in self._crashes if crash]

    @property
    def has_suspects(self) -> bool:
        return len(self._crashes) >= _CRASHES_TO_SUSPECT

    @property
    def is_proven(self) -> bool:
        return len(self._crashes) >= _CRASHES_TO_QUARANTINE

    def suspects(self, sequence_id: str) -> bool:
        return self.has_suspects and any(sequence_id in crash for crash in self._crashes)
