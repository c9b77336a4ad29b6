"""Which adapter has which of the runner's slots, and who may have one next."""

from collections.abc import Callable, Iterable, Iterator, Set

from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.engine.sequence import Sequence

_PATIENT_STEPS = 32


def adapters_of(sequences: Iterable[Sequence]) -> set[str]:
    return {sequence.adapter.digest for sequence in sequences if sequence.adapter}


class AdapterSlots:
    def __init__(self, num_slots: int, place: Callable[[int, LoadedAdapter], None]) -> None:
        self._num_slots = num_slots
        self._place = place
        self._slots: dict[str, int] = {}  # by digest, oldest first
        self._placed: dict[int, str] = {}  # what the runner has

    def has_room(self, digest: str, in_use: Set[str]) -> bool:
        return digest in in_use or len(in_use) < self._num_slots

    def admissible(self, waiting: Iterable[Sequence], in_use: Set[str]) -> Iterator[Sequence]:
        """Behind one that lacks a slot, the oldest adapter gets no more, so that its slot frees.

        That may have a long stream, so after a while no adapter gets any.
        """
        draining: Set[str] = set()
        for sequence in waiting:
            if (adapter := sequence.adapter) is None:
                yield sequence
            elif self.has_room(adapter.digest, in_use):
                if adapter.digest not in draining:
                    yield sequence
            elif sequence.num_steps_without_slot > _PATIENT_STEPS:
                draining = in_use
            elif not draining:
                draining = {next(digest for digest in self._slots if digest in in_use)}

    def assign(self, digest: str, in_use: Set[str]) -> int:
        """Given that it `has_room`."""
        if digest not in self._slots:
            slot = len(self._slots) + 1
            if slot > self._num_slots:
                slot = self._slots.pop(next(other for other in self._slots if other not in in_use))
            self._slots[digest] = slot
        return self._slots[digest]

    def fill(self, sequences: Iterable[Sequence]) -> None:
        """As a part of their step, so that an error here is isolated as any other is."""
        for sequence in sequences:
            adapter, slot = sequence.adapter, sequence.adapter_slot
            if adapter and self._placed.get(slot) != adapter.digest:
                self._placed.pop(slot, None)
                self._place(slot, adapter)
                self._placed[slot] = adapter.digest
