"""An encoder's step: take the waiting sequences that fit, whoever sent them, and finish them."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stanchion_shared.errors import Problem, RequestError, bad_request
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Attempt, AttemptId, Output
from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_worker.engine.commands import Report
from stanchion_worker.engine.lanes import Encode, Lanes, Vectors
from stanchion_worker.runner import DeviceError

log = logging.getLogger(__name__)

_NOT_FINITE = Problem(500, "computation_failed", "The result for this input is not finite")


class EncoderEngine:
    def __init__(
        self,
        encode: Encode,
        card: Card,
        vocab_size: int,
        on_suspect: Callable[[AttemptId], None],
        lanes: Lanes | None = None,
    ) -> None:
        """A `DeviceError` ends the engine. Any other error fails one sequence."""
        self._encode = encode
        self._card = card
        self._vocab_size = vocab_size
        self._on_suspect = on_suspect
        self._lanes = lanes or Lanes()
        self._waiting: dict[AttemptId, Attempt] = {}
        self._report = Report()

    def admit(self, attempt: Attempt) -> None:
        try:
            check_input(attempt.spec, self._card, self._vocab_size)
        except RequestError as error:
            self._report.fail(attempt, error)
        else:
            self._waiting[attempt.id] = attempt

    def drop(self, attempt_id: AttemptId) -> None:
        self._waiting.pop(attempt_id, None)

    def step(self) -> bool:
        """Returns False if nothing was finished."""
        self._fill_lanes()
        if self._lanes.running:
            ended = self._lanes.take_ended()
            for job in ended:
                self._finish(job.batch, job.vectors.result)
            return bool(ended)
        if not self._waiting:
            return False
        batch = self._take(self._card.max_step_tokens)
        if batch[0].is_suspect:
            self._on_suspect(batch[0].id)
        self._compute(batch)
        return True

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        num_in_lanes = len(self._lanes.running)
        report.num_held = len(self._waiting) + num_in_lanes
        report.num_running = num_in_lanes or len(self._choose(self._card.max_step_tokens))
        return report

    def _fill_lanes(self) -> None:
        """Stops at a sequence that is not for a lane, which runs once they are all empty."""
        while self._waiting and not (first := self._in_order()[0]).is_suspect:
            num_waiting_tokens = sum(each.num_tokens for each in self._waiting.values())
            if not (room := self._lanes.room(first.num_tokens, num_waiting_tokens)):
                return
            self._lanes.start(self._take(min(room, self._card.max_step_tokens)))

    def _take(self, room: int) -> list[Attempt]:
        return [self._waiting.pop(attempt.id) for attempt in self._choose(room)]

    def _in_order(self) -> list[Attempt]:
        """A suspect stands alone."""
        if suspect := next((a for a in self._waiting.values() if a.is_suspect), None):
            return [suspect]
        return sorted(self._waiting.values(), key=lambda a: a.is_background)

    def _choose(self, room: int) -> list[Attempt]:
        """The oldest always runs, so shorter ones that fill the step's gaps cannot starve it."""
        batch: list[Attempt] = []
        for attempt in self._in_order():
            if not batch or attempt.num_tokens <= room:
                batch.append(attempt)
                room -= attempt.num_tokens
        return batch

    def _compute(self, batch: list[Attempt]) -> None:
        self._finish(batch, partial(self._encode, [attempt.spec for attempt in batch]))

    def _finish(self, batch: list[Attempt], get_vectors: Callable[[], Vectors]) -> None:
        try:
            vectors = get_vectors()
        except DeviceError:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._report.fail(batch[0], error)
                return
            log.warning("A step raised %s; its sequences will each run alone", type(error).__name__)
            for attempt in batch:
                self._compute([attempt])
            return
        for attempt, vector in zip(batch, vectors, strict=True):
            report_vector(self._report, attempt, vector)


def check_input(spec: SequenceSpec, card: Card, vocab_size: int) -> None:
    token_ids, limit = spec.prompt_ids, card.context_length
    if spec.pooling is None:
        raise bad_request(f"The model {card.model} cannot generate text")
    if not 0 < len(token_ids) <= limit:
        raise bad_request(f"The worker takes 1 to {limit} tokens, got {len(token_ids)}")
    if min(token_ids) < 0 or max(token_ids) >= vocab_size:
        raise bad_request(f"Token ids must be from 0 to {vocab_size - 1}")


def report_vector(
    report: Report, attempt: Attempt, vector: NDArray[np.float32], num_cached_tokens: int = 0
) -> None:
    if np.isfinite(vector).all():
        packed = vector.astype("<f4").tobytes()
        report.outputs.append(Output(*attempt.id, 0, [], num_cached_tokens, "stop", vector=packed))
    else:
        report.fail(attempt, RequestError(_NOT_FINITE))
