"""Reads adapters, off the step thread, and keeps the recent ones in the host's memory."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from stanchion_shared.byte_cache import ByteCache
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.adapters import Adapter
from stanchion_worker.adapter_runner import AdapterRunner, LoadedAdapter

log = logging.getLogger(__name__)

_MAX_BYTES = 2 << 30
_NUM_THREADS = 4  # so that one long download does not hold up the others

Result = TypeVar("Result")
Locate = Callable[[str, str | None], tuple[Path, str, str | None]]


class AdapterLibrary:
    def __init__(self, runner: AdapterRunner, locate: Locate, wake: Callable[[], None]) -> None:
        """`locate` turns a source and a revision into a folder, and the two as they are pinned."""
        self._runner = runner
        self._locate = locate
        self._wake = wake
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "adapter")
        self._lock = threading.Lock()
        self._permanent: dict[str, LoadedAdapter] = {}
        self._recent: ByteCache[LoadedAdapter] = ByteCache(_MAX_BYTES)
        self._pending: dict[Adapter, Future[LoadedAdapter]] = {}
        self.digests: frozenset[str] = frozenset()  # of those in memory

    def add(self, source: str) -> Adapter:
        """Reads one now, and keeps it whatever becomes of its files."""
        adapter, loaded = self._read(source, None)
        self._permanent[adapter.digest] = loaded
        return adapter

    def check(self, source: str) -> Future[Adapter]:
        return self._start(lambda: self._read(source, None)[0])

    def get(self, adapter: Adapter) -> Future[LoadedAdapter]:
        with self._lock:
            if loaded := self._permanent.get(adapter.digest) or self._recent.get(adapter.digest):
                ready: Future[LoadedAdapter] = Future()
                ready.set_result(loaded)
                return ready
            if adapter not in self._pending:
                self._pending[adapter] = self._start(lambda: self._read_again(adapter))
            return self._pending[adapter]

    def _start(self, work: Callable[[], Result]) -> Future[Result]:
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _read(self, source: str, revision: str | None) -> tuple[Adapter, LoadedAdapter]:
        folder, source, revision = self._locate(source, revision)
        loaded = self._runner.read_adapter(folder)
        with self._lock:
            self._recent.put(loaded.digest, loaded, loaded.num_bytes)
            self.digests = frozenset([*self._permanent, *self._recent])
        return Adapter(loaded.digest, source, revision), loaded

    def _read_again(self, adapter: Adapter) -> LoadedAdapter:
        """The caller of a model is not told where the server's files are."""
        try:
            found, loaded = self._read(adapter.source, adapter.revision)
        except RequestError as error:
            log.warning("An adapter cannot be read again: %s", error)
            raise _unavailable("cannot be read by its worker, whose log says why") from None
        finally:
            with self._lock:
                del self._pending[adapter]
        if found.digest != adapter.digest:
            raise _unavailable("has changed since it was loaded")
        return loaded


def _unavailable(cause: str) -> RequestError:
    message = f"The adapter {cause}; an admin must load it again"
    return RequestError(Problem(409, "adapter_unavailable", message, "model"))
