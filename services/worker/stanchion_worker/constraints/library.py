"""Loads grammars, off the step thread, and keeps the recent ones."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from stanchion_shared.byte_cache import ByteCache
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.process.heap import release_free_memory
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.hashing import grammar_key
from stanchion_shared.wire.sequences import GrammarSpec

if TYPE_CHECKING:
    from stanchion_worker.constraints.matcher import Grammar, GrammarLoader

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

    def warm_up(self) -> None:
        """Indexes the vocabulary before the first grammar needs it, which meets any error anew."""
        self.threads.submit(self._get_loader)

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
        # Imported on first use: xgrammar would slow every start.
        from stanchion_worker.constraints.matcher import GrammarLoader

        with self._loader_lock:
            if self._loader is None:
                self._loader = GrammarLoader(self._assets)
                release_free_memory()
            return self._loader
