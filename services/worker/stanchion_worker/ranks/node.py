"""A host other than the first. It keeps its ranks' processes alive, and is not on the bus."""

import asyncio
import signal
from functools import partial

from stanchion_shared.errors import StartupError
from stanchion_shared.process.children import signal_child, start_linked_child
from stanchion_shared.process.framing import frame, receive_frame
from stanchion_shared.process.supervision import EXIT_CANNOT_START, Watchdog, keep_alive
from stanchion_worker.ranks.link import RANK_MODULE, Configure
from stanchion_worker.settings import WorkerSettings


class Node:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._loaded: set[int] = set()

    async def keep_ranks_alive(self) -> None:
        """Runs until cancelled, or until a rank's first start shows that it cannot work."""
        try:
            async with asyncio.TaskGroup() as keepers:
                for rank in self._settings.local_ranks:
                    keepers.create_task(keep_alive(f"Rank {rank}", partial(self._run, rank)))
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    @property
    def state(self) -> str:
        """Ready only within a whole group, so that a rolling update takes one group at a time."""
        return "loading" if self.missing() else "ready"

    def missing(self) -> list[str]:
        return [f"rank {r} is loading" for r in self._settings.local_ranks if r not in self._loaded]

    async def _run(self, rank: int, is_first: bool) -> str:
        process, reader, writer = await start_linked_child(RANK_MODULE, str(rank))
        writer.write(frame(Configure(self._settings.for_child())))
        watchdog = Watchdog(process)
        # Apart from the wait: a rank that died may have shared its socket.
        noting = asyncio.create_task(self._note_loaded(rank, reader))
        try:
            code = await process.wait()
        finally:
            signal_child(process, signal.SIGKILL)
            noting.cancel()
            writer.close()
            self._loaded.discard(rank)
        if code == EXIT_CANNOT_START and is_first:
            raise StartupError(f"Rank {rank} cannot start, for the reason logged above")
        return watchdog.fate(code) if code else "ended with its group"

    async def _note_loaded(self, rank: int, reader: asyncio.StreamReader) -> None:
        if await receive_frame(reader):
            self._loaded.add(rank)
