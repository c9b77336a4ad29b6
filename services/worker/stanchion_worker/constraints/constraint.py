"""Fills a sequence's masks on other threads, while the model runs."""

import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.wire.messages import Attempt
from stanchion_shared.wire.sequences import GrammarSpec
from stanchion_worker.constraints.library import GrammarLibrary
from stanchion_worker.constraints.masks import Masks

if TYPE_CHECKING:
    from stanchion_worker.constraints.matcher import Matcher

MASK_GRACE_S = 0.02  # how long a finished step waits for a mask
_MAX_MASK_CPU_S = 0.25
_MAX_MASK_WALL_S = 60.0  # also covers a resumed sequence's replay, on a busy machine


class Constraint:
    """One sequence's matcher. At most one task works on it at a time."""

    def __init__(self, library: GrammarLibrary, attempt: Attempt, spec: GrammarSpec) -> None:
        self._library = library
        self._attempt = attempt
        self._kind = spec.kind
        self._grammar = library.get(spec)
        self._matcher: Matcher | None = None
        self._position = 0
        self._task: Future[Masks] | None = None
        self._started_at = 0.0
        self.is_slow = False  # then no step counts on its mask before it is there

    @property
    def has_grammar(self) -> bool:
        return self._grammar.done()

    def prepare(self, new_ids: list[int], guess_ids: list[int], max_draft: int) -> None:
        """Starts on the masks that follow the sequence's new tokens."""
        self._position += len(new_ids)
        num_left = self._attempt.spec.max_tokens - self._position
        self._started_at = time.monotonic()
        self._task = self._library.threads.submit(
            self._advance, new_ids, num_left, guess_ids, max_draft
        )
        self._task.add_done_callback(self._on_done)

    def poll(self, timeout_s: float = 0.0) -> Masks | None:
        """The masks if they are ready. Raises if they never will be."""
        if self._task is None:
            if not self._grammar.done():
                return None
            self.prepare(self._attempt.output_ids, [], 0)
            return self.poll(timeout_s)
        try:
            masks = self._task.result(max(timeout_s, 0.0))
        except TimeoutError:
            if time.monotonic() - self._started_at > _MAX_MASK_WALL_S:
                raise self._too_slow(_MAX_MASK_WALL_S) from None
            return None
        if masks.cpu_s > _MAX_MASK_CPU_S:
            raise self._too_slow(_MAX_MASK_CPU_S)
        self.is_slow = masks.cpu_s > MASK_GRACE_S / 4
        return masks

    def _advance(
        self, new_ids: list[int], num_left: int, guess_ids: list[int], max_draft: int
    ) -> Masks:
        if self._matcher is None:
            spec = self._attempt.spec
            self._matcher = self._grammar.result().start(self._kind, spec.call_trigger)
            self._matcher.continue_from(spec.answer_start)
        return self._matcher.advance(new_ids, num_left, guess_ids, max_draft)

    def _on_done(self, _: "Future[Masks]") -> None:
        self._library.wake()

    def _too_slow(self, limit_s: float) -> RequestError:
        return bad_request(
            f"After {self._position} tokens the grammar needs more than {limit_s:g} s to "
            "work out which tokens may follow. It is probably ambiguous: rewrite it so that a "
            "text can be parsed in only one way.",
            code="grammar_too_slow",
        )
