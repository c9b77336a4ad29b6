"""Fetches the images or audio that sequences lack, and gives their encoder turns between steps."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.messages import AttemptId
from stanchion_worker.engine.media_encoding import MediaEncoding
from stanchion_worker.engine.preemption import Occupancy
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.engine.step_budget import TARGET_STEP_S
from stanchion_worker.engine.turns import Turns
from stanchion_worker.runner import DeviceError

_MAX_AHEAD = 4  # inputs that are fetched, and again results that wait for a seat: both are large


class _Need(NamedTuple):
    sequence: Sequence
    digest: str


@dataclass(frozen=True)
class _Job:
    need: _Need
    turns: Turns


class MediaQueue:
    def __init__(
        self,
        encoding: MediaEncoding,
        fetch: Callable[[AttemptId, str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`fetch` asks for the bytes with a digest, which `provide` then delivers."""
        self._encoding = encoding
        self._fetch = fetch
        self._clock = clock
        self._sequences: dict[Sequence, None] = {}
        self._inputs: dict[_Need, bytes | None] = {}  # most urgent first; None is on its way
        self._job: _Job | None = None
        self._num_waiting = 0  # interactive sequences
        self._credit_s = 0.0
        self.failures: list[tuple[Sequence, Exception]] = []  # for the engine to take

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence, None)
        self.interrupt(sequence)

    def interrupt(self, sequence: Sequence) -> None:
        """It has lost the blocks that an encoder might be filling."""
        if self._job and self._job.need.sequence is sequence:
            self._job.turns.cancel()
            self._job = None

    def provide(
        self, attempt_id: AttemptId, digest: str, data: bytes, problem: Problem | None
    ) -> None:
        for need in self._inputs:
            if (need.sequence.attempt.id, need.digest) == (attempt_id, digest):
                self._inputs[need] = data
                if problem:
                    self.failures.append((need.sequence, RequestError(problem)))
                    self.remove(need.sequence)

    def plan(self, occupancy: Occupancy) -> Sequence | None:
        """Fetches what is needed soon. Returns the sequence that the next turn is for."""
        needs = self._needs(occupancy)
        known, self._inputs = self._inputs, {need: self._inputs.get(need) for need in needs}
        for need in needs:
            if need not in known:
                self._fetch(need.sequence.attempt.id, need.digest)
        ready = [need for need, data in self._inputs.items() if data is not None]
        if job := self._job:
            gives_way = _is_background(job.need) and not all(map(_is_background, ready))
            if gives_way or job.need not in ready:
                self.interrupt(job.need.sequence)
        if ready and not self._job:
            work = partial(self._encoding.encode, ready[0].sequence, self._inputs[ready[0]] or b"")
            self._job = _Job(ready[0], Turns(work, self._clock))
        return self._job.need.sequence if self._job else None

    def take_turn(self, streams_s: float | None) -> None:
        """`streams_s` is how long the last step took, or None if no stream waits for the next."""
        assert self._job
        if streams_s is None:
            self._credit_s = TARGET_STEP_S
        elif streams_s:
            earned_s = streams_s * self._encoding.share * max(self._num_waiting, 1)
            self._credit_s = min(self._credit_s + earned_s, TARGET_STEP_S)
        if self._credit_s <= 0:
            return
        job, started_at = self._job, self._clock()
        try:
            job.turns.take(self._credit_s)
        except DeviceError:
            raise
        except Exception as error:
            self.failures.append((job.need.sequence, error))
        self._credit_s = min(self._credit_s - (self._clock() - started_at), 0)
        if job.turns.is_done:
            self._job = None
            del self._inputs[job.need]
            self.recall()

    def recall(self) -> bool:
        """Gives sequences what has been encoded already. Says whether any needs no more."""
        lacking = [sequence for sequence in self._sequences if sequence.missing_media]
        for sequence in lacking:
            try:
                self._encoding.recall(sequence)
            except Exception as error:
                self.failures.append((sequence, error))
                self.remove(sequence)
        return not all(x.missing_media and x in self._sequences for x in lacking)

    def _needs(self, occupancy: Occupancy) -> list[_Need]:
        """One for each digest. Results that cannot be used yet hold back others of their kind."""
        if not any(sequence.missing_media for sequence in self._sequences):
            return []
        running, held_back = occupancy.running, occupancy.held_back()
        due = [sequence for sequence in self._sequences if sequence not in held_back]
        lacking = [_Need(x, digest) for x in due if (digest := x.missing_media)]
        self._num_waiting = len(lacking) - sum(map(_is_background, lacking))
        parked = [
            x.attempt.is_background
            for x in due
            if x.images and x.images.holds_features and x not in running
        ]
        is_full = {True: len(parked) >= _MAX_AHEAD, False: parked.count(False) >= _MAX_AHEAD}
        by_digest: dict[str, _Need] = {}
        for need in sorted(lacking, key=lambda x: (_is_background(x), x not in self._inputs)):
            if need.sequence in running or not is_full[_is_background(need)]:
                by_digest.setdefault(need.digest, need)
        return list(by_digest.values())[:_MAX_AHEAD]


def _is_background(need: _Need) -> bool:
    return need.sequence.attempt.is_background
