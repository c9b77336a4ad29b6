"""Which sequences hold a seat and blocks, which wait for them, and who gives way to whom."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from stanchion_worker.cache.kv_cache import Allocation, KVCache
from stanchion_worker.engine.adapter_slots import AdapterSlots, adapters_of
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.plan import BlockCopy

_MAX_HEADROOM = 0.5  # of the pool
_HEADROOM_KEPT = 0.998  # by each step, so it halves in about 350


@dataclass(eq=False, slots=True)
class Lane:
    """The interactive sequences, or the background ones."""

    waiting: deque[Sequence] = field(default_factory=deque)
    running: dict[Sequence, Allocation] = field(default_factory=dict)  # oldest first

    def suspect(self) -> Sequence | None:
        for sequence in (*self.running, *self.waiting):
            if sequence.is_suspect and not sequence.sits_out:
                return sequence
        return None


class Occupancy:
    def __init__(
        self,
        cache: KVCache,
        num_seats: int,
        on_requeue: Callable[[Sequence], None] = lambda _: None,
        slots: AdapterSlots | None = None,
    ) -> None:
        self._slots = slots
        self._on_requeue = on_requeue
        self._cache = cache
        self._num_seats = num_seats
        self.interactive, self.background = Lane(), Lane()
        self.running: dict[Sequence, Allocation] = {}  # of both lanes
        self.num_preemptions = 0
        # Blocks that interactive work lately took from background work, which leaves as many free
        # when it starts. It would otherwise be computed again only to be preempted again.
        self._headroom = 0.0

    def add(self, sequence: Sequence) -> None:
        waiting = self._lane(sequence).waiting
        if self._cache.return_interval:
            _mark_parting(sequence, [*self.running, *waiting])
        # A resumed one goes first: a client is in the middle of reading it.
        waiting.insert(0 if sequence.position else len(waiting), sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self._lane(sequence).running[sequence]
            self._cache.release(self.running.pop(sequence))
            sequence.encoder_output = None
        else:
            self._lane(sequence).waiting.remove(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Takes a running sequence's blocks away. What stays cached need not be computed again."""
        points = sequence.return_points
        keeps_end, points.keeps_end = points.keeps_end, True  # it will go on from there itself
        self.remove(sequence)
        points.keeps_end = keeps_end
        sequence.num_computed_tokens = 0
        sequence.draft_ids = []
        self._lane(sequence).waiting.appendleft(sequence)
        self._on_requeue(sequence)

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Finds blocks for a running sequence's draft, if nobody has to give way."""
        return self._cache.grow(self.running[sequence], num_tokens)

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        sequence.num_computed_tokens = self._cache.commit(
            self.running[sequence], sequence.cache_ids, num_computed_tokens
        )
        if sequence.images and sequence.images.holds_features:
            sequence.images.look_ahead(sequence.num_computed_tokens)

    def count_step(self) -> None:
        self._headroom *= _HEADROOM_KEPT
        for lane in (self.interactive, self.background) if self._slots else ():
            if first := next(self._without_slot(lane), None):
                first.num_steps_without_slot += 1

    def match(self, sequence: Sequence) -> Allocation:
        return self._cache.match(
            sequence.prefix_key,
            sequence.cache_ids,
            sequence.first_logit_index,
            sequence.return_points,
        )

    def candidates(self, lane: Lane) -> Iterator[Sequence]:
        """Those of its waiting sequences that lack only a seat and blocks."""
        return (sequence for sequence in self._admissible(lane) if not sequence.sits_out)

    def held_back(self) -> set[Sequence]:
        """The sequences that wait for an adapter's slot, or behind one that does."""
        if not self._slots:
            return set()
        return {*self._without_slot(self.interactive), *self._without_slot(self.background)}

    def lacks_slot(self, sequence: Sequence) -> bool:
        """For its adapter, even if background work gives way."""
        if not (sequence.adapter and self._slots):
            return False
        in_use = self._rival_adapters(self._lane(sequence))
        return not self._slots.has_room(sequence.adapter.digest, in_use)

    def may_start(self, lane: Lane) -> bool:
        """Whether it is worth looking at the lane's waiting sequences."""
        if lane is self.interactive:
            return len(lane.running) < self._num_seats
        is_unopposed = all(sequence.sits_out for sequence in self.interactive.waiting)
        return is_unopposed and len(self.running) < self._num_seats

    def start(self, sequence: Sequence, hit: Allocation, copies: list[BlockCopy]) -> bool:
        """Gives a waiting sequence a seat and blocks, and adds to `copies` what its hit needs."""
        lane = self._lane(sequence)
        if not self.may_start(lane) or self.lacks_slot(sequence):
            return False
        if (adapter := sequence.adapter) and self._slots:
            while not self._slots.has_room(adapter.digest, adapters_of(self.running)):
                self._take_slot_from_background()
                hit = self.match(sequence)
        while (needed := self._reserve(sequence, hit)) is None:
            if lane is self.background or not self.background.running:
                return False
            self.preempt(sequence)
            hit = self.match(sequence)  # as long as before, but perhaps in another block
        lane.waiting.remove(sequence)
        if adapter and self._slots:
            sequence.adapter_slot = self._slots.assign(adapter.digest, adapters_of(self.running))
        sequence.encoder_output = hit.cross.output if hit.cross else None
        self.running[sequence] = lane.running[sequence] = hit
        copies += needed
        sequence.num_computed_tokens = hit.num_cached_tokens
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(hit.num_cached_tokens, sequence.num_prompt_tokens - 1)
        return True

    def make_room(self, sequence: Sequence) -> bool:
        """Finds the blocks for its next chunk. False if it has had to give way itself."""
        while (allocation := self.running.get(sequence)) is not None:
            if self._cache.grow(allocation, len(sequence.token_ids)):
                return True
            self.preempt(sequence)
        return False

    def preempt(self, needy: Sequence, *, spares_needy: bool = False) -> bool:
        """Requeues the youngest background sequence, or else the youngest in the needy's lane."""
        candidates = chain(reversed(self.background.running), reversed(self._lane(needy).running))
        victim = next((s for s in candidates if not (spares_needy and s is needy)), None)
        if victim is None:
            return False
        num_free, lacks_seat = self._cache.pool.num_free, self._lacks_seat(needy)
        self.requeue(victim)
        self.num_preemptions += 1
        if self._lane(victim) is not self._lane(needy) and not lacks_seat:
            headroom = self._headroom + self._cache.pool.num_free - num_free
            self._headroom = min(headroom, _MAX_HEADROOM * self._cache.pool.num_blocks)
        return True

    def _admissible(self, lane: Lane) -> Iterable[Sequence]:
        if not (self._slots and lane.waiting):
            return lane.waiting
        return self._slots.admissible(lane.waiting, self._rival_adapters(lane))

    def _without_slot(self, lane: Lane) -> Iterator[Sequence]:
        admissible = set(self._admissible(lane))
        return (sequence for sequence in lane.waiting if sequence not in admissible)

    def _rival_adapters(self, lane: Lane) -> set[str]:
        return adapters_of(lane.running if lane is self.interactive else self.running)

    def _take_slot_from_background(self) -> None:
        shared = adapters_of(self.interactive.running)
        victims = [x for x in self.background.running if adapters_of([x]) - shared]
        for sequence in reversed(victims):
            if sequence.adapter_slot == victims[-1].adapter_slot:
                self.requeue(sequence)
                self.num_preemptions += 1

    def _lacks_seat(self, sequence: Sequence) -> bool:
        return sequence not in self.running and len(self.running) >= self._num_seats

    def _lane(self, sequence: Sequence) -> Lane:
        return self.background if sequence.attempt.is_background else self.interactive

    def _reserve(self, sequence: Sequence, hit: Allocation) -> list[BlockCopy] | None:
        if self._lacks_seat(sequence):
            return None
        # One spare block for each running sequence, or the newcomer would be preempted at once.
        num_spare = len(self.running)
        if sequence.attempt.is_background and self.background.running:
            num_spare += int(self._headroom)
        return self._cache.reserve(hit, len(sequence.token_ids), num_spare)


def _mark_parting(sequence: Sequence, others: list[Sequence]) -> None:
    """Has the first that will compute most of its prompt keep what it needs to go on from there."""
    first, longest = None, 0
    for other in others:
        if sequence.agrees_at(longest, other) and (end := sequence.num_reusable(other)) > longest:
            first, longest = other, end
    if first:
        first.return_points.chosen.add(longest)
