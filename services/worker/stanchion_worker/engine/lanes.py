"""Runs an encoder's short sequences in lanes: threads that each compute a batch of their own.

Threads that share a step wait for each other after every operation, and all of them stand still
while the gateway has the core of one. Lanes never wait for each other.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stanchion_shared.wire.messages import Attempt
from stanchion_shared.wire.sequences import SequenceSpec

Vectors = NDArray[np.float32]
Encode = Callable[[Sequence[SequenceSpec]], Vectors]

MAX_LANE_TOKENS = 256
_MIN_LANE_TOKENS = 32  # each lane reads all the weights, which fewer rows would not hide
_ENOUGH_TOKENS = 64  # for the Python around a batch to matter little
_MAX_IMBALANCE = 1.2  # about what threads lose by sharing a short step
_OVERDUE_S = 1.0


class Job(NamedTuple):
    batch: list[Attempt]
    vectors: Future[Vectors]
    started_at: float


class Lanes:
    def __init__(
        self,
        encoders: Sequence[Encode] = (),
        wake: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`wake` is called, on another thread, whenever a batch has ended."""
        self._encoders = encoders
        self._wake = wake
        self._clock = clock
        self._threads = ThreadPoolExecutor(max(len(encoders), 1), "lane")
        self._jobs: dict[int, Job] = {}  # by lane, the oldest first

    @property
    def running(self) -> list[Attempt]:
        return [attempt for job in self._jobs.values() for attempt in job.batch]

    def room(self, next_tokens: int, num_waiting_tokens: int) -> int:
        """The tokens for a batch that begins with a sequence of `next_tokens`; 0 if none may.

        None may unless every lane has about as much to do; otherwise a shared step ends sooner.
        """
        num_lanes = len(self._encoders)
        if len(self._jobs) == num_lanes:
            return 0
        num_held_tokens = num_waiting_tokens + sum(each.num_tokens for each in self.running)
        share = min(num_held_tokens // num_lanes, MAX_LANE_TOKENS)
        if share < _MIN_LANE_TOKENS or next_tokens > min(_MAX_IMBALANCE * share, MAX_LANE_TOKENS):
            return 0
        # Batches shrink with the queue, so that the lanes end together.
        return min(max(num_waiting_tokens // num_lanes, _ENOUGH_TOKENS), share)

    def start(self, batch: list[Attempt]) -> None:
        lane = next(i for i in range(len(self._encoders)) if i not in self._jobs)
        vectors = self._threads.submit(self._encoders[lane], [attempt.spec for attempt in batch])
        self._jobs[lane] = Job(batch, vectors, self._clock())
        vectors.add_done_callback(lambda _: self._wake())

    def take_ended(self) -> list[Job]:
        """Waits for one if no lane is free."""
        jobs = list(self._jobs.values())
        if jobs and self._clock() - jobs[0].started_at > _OVERDUE_S:
            wait([jobs[0].vectors])  # only an engine that falls silent is known to be stuck
        elif jobs and len(jobs) == len(self._encoders):
            wait([job.vectors for job in jobs], return_when=FIRST_COMPLETED)
        ended = [lane for lane, job in self._jobs.items() if job.vectors.done()]
        return [self._jobs.pop(lane) for lane in ended]
