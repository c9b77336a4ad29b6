"""Keeps grammars off the step thread: loading them, and filling their masks."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from stanchion_shared.byte_cache import ByteCache
from stanchion_shared.errors import Problem, RequestError, bad_request
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.hashing import grammar_key
from stanchion_shared.wire.sequences import GrammarSpec
from stanchion_worker.constraints.masks import Masks
from stanchion_worker.engine.sequence import Sequence

if TYPE_CHECKING:
    from stanchion_worker.constraints.matcher import Grammar, GrammarLoader, Matcher

MASK_GRACE_S = 0.02  # how long a finished step waits for a mask
_MAX_MASK_CPU_S = 0.25
_MAX_MASK_WALL_S = 60.0  # also covers a resumed sequence's replay, on a busy machine
_MAX_GRAMMAR_BYTES = 256 << 20


class GrammarLibrary:
    """The loaded grammars. `fetch` asks for a missing one, which `provide` then delivers."""

    def __init__(
        self,
        card: Card,
        assets: ModelAssets,
        fetch: Callable[[str, GrammarSpec], None],
        wake: Callable[[], None],
    ) -> None:
        self.wake = wake
        # A thread for every sequence if need be, so that slow masks cannot crowd out quick ones.
        self.threads = ThreadPoolExecutor(card.max_num_sequences + 1, "mask")
        self._card = card
        self._assets = assets
        self._fetch = fetch
        self._loader: GrammarLoader | None = None
        self._lock = threading.Lock()
        self._loader_lock = threading.Lock()
        self._loaded: ByteCache[Future[Grammar]] = ByteCache(_MAX_GRAMMAR_BYTES)
        self._pending: dict[str, Future[Grammar]] = {}

    def get(self, spec: GrammarSpec) -> "Future[Grammar]":
        key = grammar_key(spec, self._card.assets_id, self._card.xgrammar_version)
        with self._lock:
            if future := self._loaded.get(key) or self._pending.get(key):
                return future
            future = self._pending[key] = Future()
        self._fetch(key, spec)
        return future

    def provide(self, key: str, blob: bytes, problem: Problem | None) -> None:
        self.threads.submit(self._load, key, blob, problem)

    def _load(self, key: str, blob: bytes, problem: Problem | None) -> None:
        try:
            if problem is not None:
                raise RequestError(problem)
            grammar = self._get_loader().load(blob)
        except Exception as error:
            with self._lock:
                self._pending.pop(key).set_exception(error)
        else:
            with self._lock:
                self._loaded.put(key, self._pending[key], grammar.num_bytes)
                self._pending.pop(key).set_result(grammar)
        self.wake()

    def _get_loader(self) -> "GrammarLoader":
        # Imported on first use: xgrammar loads transformers, which would slow every start.
        from stanchion_worker.constraints.matcher import GrammarLoader

        with self._loader_lock:
            self._loader = self._loader or GrammarLoader(self._assets)
            return self._loader


class Constraint:
    """One sequence's matcher. At most one task works on it at a time."""

    def __init__(self, library: GrammarLibrary, sequence: Sequence, spec: GrammarSpec) -> None:
        self._library = library
        self._sequence = sequence
        self._kind = spec.kind
        self._grammar = library.get(spec)
        self._matcher: Matcher | None = None
        self._num_accepted = sequence.num_prompt_tokens
        self._task: Future[Masks] | None = None
        self._started_at = 0.0
        self.is_slow = False  # then no step counts on its mask before it is there

    @property
    def has_grammar(self) -> bool:
        return self._grammar.done()

    def prepare(self, guess_ids: list[int], max_draft: int) -> None:
        """Starts on the masks that follow the sequence's latest token."""
        sequence = self._sequence
        new_ids = sequence.token_ids[self._num_accepted :]
        self._num_accepted = len(sequence.token_ids)
        num_left = sequence.attempt.spec.max_tokens - sequence.position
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
            self.prepare([], 0)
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
            spec = self._sequence.attempt.spec
            self._matcher = self._grammar.result().start(self._kind, spec.call_trigger)
            self._matcher.continue_from(spec.answer_start)
        return self._matcher.advance(new_ids, num_left, guess_ids, max_draft)

    def _on_done(self, _: "Future[Masks]") -> None:
        self._library.wake()

    def _too_slow(self, limit_s: float) -> RequestError:
        return bad_request(
            f"After {self._sequence.position} tokens the grammar needs more than {limit_s:g} s to "
            "work out which tokens may follow. It is probably ambiguous: rewrite it so that a "
            "text can be parsed in only one way.",
            code="grammar_too_slow",
        )
