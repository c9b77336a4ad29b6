"""Runs a long computation a little at a time, on a thread that works only while its caller waits.

Two threads that both used the kernels at once would spin on each other's cores.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from stanchion_worker.towers import Pause


class Turns:
    def __init__(self, work: Callable[[Pause], None], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._works, self._rests = threading.Semaphore(0), threading.Semaphore(0)
        self._deadline = 0.0
        self._is_cancelled = False
        self._error: Exception | None = None
        self.is_done = False
        threading.Thread(target=self._run, args=(work,), name="encoder", daemon=True).start()

    def take(self, seconds: float) -> None:
        """Returns at the first pause after that long. Raises what the work raises."""
        self._deadline = self._clock() + seconds
        self._works.release()
        self._rests.acquire()
        if self._error and not self._is_cancelled:
            raise self._error

    def cancel(self) -> None:
        """Returns once the work has let go of everything."""
        self._is_cancelled = True
        while not self.is_done:
            self.take(0)

    def _run(self, work: Callable[[Pause], None]) -> None:
        try:
            self._await_turn()
            work(self._pause)
        except Exception as error:
            self._error = error
        finally:
            self.is_done = True
            self._rests.release()

    def _pause(self) -> None:
        if self._clock() >= self._deadline:
            self._rests.release()
            self._await_turn()

    def _await_turn(self) -> None:
        self._works.acquire()
        if self._is_cancelled:
            raise CancelledError
