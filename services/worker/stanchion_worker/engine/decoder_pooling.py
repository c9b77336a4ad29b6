"""A pooling decoder's prompts are batched and cached as a generator's, and end in a vector."""

from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Attempt, AttemptId
from stanchion_worker.engine.batcher import ScheduledChunk, Step
from stanchion_worker.engine.paged_engine import Commits, PagedEngine
from stanchion_worker.engine.pooling import check_input, report_vector
from stanchion_worker.runner import Runner

Vectors = list[NDArray[np.float32]]

# It would know nothing of the model's template, nor keep one key's prefixes from another's.
_OLD_GATEWAY = Problem(500, "computation_failed", "This model needs a newer gateway; upgrade it")


class DecoderPoolingEngine(PagedEngine):
    def __init__(
        self,
        runner: Runner,
        vectors: Callable[[], Vectors],  # of the last step's logit rows
        card: Card,
        *,
        padding_id: int | None = None,
        caches: bool = True,
        on_suspect: Callable[[AttemptId | None], None] = lambda _: None,
    ) -> None:
        super().__init__(runner, card, caches, on_suspect)
        self._vectors = vectors
        self._padding_id = padding_id

    def admit(self, attempt: Attempt) -> None:
        spec = attempt.spec
        try:
            check_input(spec, self._card, self._runner.traits.vocab_size)
            if spec.pooling and not spec.pooling.is_cached:
                raise RequestError(_OLD_GATEWAY)
        except RequestError as error:
            self._report.fail(attempt, error)
            return
        length = len(spec.prompt_ids)
        while length > 1 and spec.prompt_ids[length - 1] == self._padding_id:
            length -= 1
        super().admit(replace(attempt, spec=replace(spec, prompt_ids=spec.prompt_ids[:length])))

    def _read(self, step: Step) -> Commits:
        vectors = self._vectors()
        return {chunk.sequence: partial(self._commit, chunk, vectors) for chunk in step.scheduled}

    def _commit(self, chunk: ScheduledChunk, vectors: Vectors) -> None:
        sequence = chunk.sequence
        self._occupancy.advance(sequence, chunk.end)
        if chunk.rows:
            vector, num_cached = vectors[chunk.rows[0]], sequence.num_cached_tokens or 0
            report_vector(self._report, sequence.attempt, vector, num_cached)
            self.drop(sequence.attempt.id)
