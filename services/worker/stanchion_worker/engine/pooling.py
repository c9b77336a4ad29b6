"""An encoder's step: take the waiting sequences that fit, whoever sent them, and finish them."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stanchion_shared.errors import Problem, RequestError, bad_request
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Attempt, AttemptId, Output
from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_worker.engine.commands import Report
from stanchion_worker.runner import DeviceError

log = logging.getLogger(__name__)

Encode = Callable[[Sequence[SequenceSpec]], NDArray[np.float32]]

_NOT_FINITE = Problem(500, "computation_failed", "The result for this input is not finite")


class EncoderEngine:
    def __init__(
        self, encode: Encode, card: Card, vocab_size: int, on_suspect: Callable[[AttemptId], None]
    ) -> None:
        """A `DeviceError` ends the engine. Any other error fails one sequence."""
        self._encode = encode
        self._card = card
        self._vocab_size = vocab_size
        self._on_suspect = on_suspect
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
        """Returns False if there was nothing to compute."""
        if not self._waiting:
            return False
        batch = [self._waiting.pop(attempt.id) for attempt in self._choose()]
        if batch[0].is_suspect:
            self._on_suspect(batch[0].id)
        self._compute(batch)
        return True

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        report.num_held = len(self._waiting)
        report.num_running = len(self._choose()) if self._waiting else 0
        return report

    def _choose(self) -> list[Attempt]:
        """The oldest always runs, so shorter ones that fill the step's gaps cannot starve it."""
        oldest, *others = sorted(self._waiting.values(), key=lambda a: a.is_background)
        if suspect := next((a for a in self._waiting.values() if a.is_suspect), None):
            return [suspect]
        batch, room = [oldest], self._card.max_step_tokens - oldest.num_tokens
        for attempt in others:
            if attempt.num_tokens <= room:
                batch.append(attempt)
                room -= attempt.num_tokens
        return batch

    def _compute(self, batch: list[Attempt]) -> None:
        try:
            vectors = self._encode([attempt.spec for attempt in batch])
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
