"""The worker's end of one engine process."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable

import msgspec

from stanchion_shared.process.children import describe_exit, is_frozen, signal_child, start_child
from stanchion_shared.wire import subjects
from stanchion_worker.engine.commands import FRAME_HEADER, Boot, Command, Event, Report, frame
from stanchion_worker.settings import WorkerSettings

_FROZEN_S = 2.0
_decode = msgspec.msgpack.Decoder(Event).decode


class EngineLink:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        clock: Callable[[], float],
    ) -> None:
        self._process = process
        self._reader, self._writer = streams
        self._clock = clock
        self._num_commands = 0
        self._silent_since: float | None = None  # None while the engine has nothing to do
        self._last_unfrozen = clock()
        self._kill_reason: str | None = None

    @classmethod
    async def start(cls, settings: WorkerSettings, clock: Callable[[], float]) -> "EngineLink":
        ours, theirs = socket.socketpair()
        streams = await asyncio.open_connection(sock=ours, limit=1 << 22)
        settings_json = settings.model_dump_json(
            include=set(WorkerSettings.model_fields) - {"nats_url", "redis_url"}
        )
        streams[1].write(frame(Boot(subjects.new_id(), settings_json)))
        with theirs:
            process = await start_child(
                "stanchion_worker.boot.engine_process",
                str(theirs.fileno()),
                # Without it, a torch-npu that lacks its toolkit breaks `import torch`.
                env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                pass_fds=[theirs.fileno()],
            )
        return cls(process, streams, clock)

    @property
    def step_s(self) -> float:
        return 0.0 if self._silent_since is None else self._clock() - self._silent_since

    def send(self, command: Command) -> None:
        self._num_commands += 1
        if self._silent_since is None:
            self._silent_since = self._clock()
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def events(self) -> AsyncIterator[Event]:
        """Ends when the process does."""
        while True:
            try:
                header = await self._reader.readexactly(FRAME_HEADER.size)
                event = _decode(await self._reader.readexactly(*FRAME_HEADER.unpack(header)))
            except (asyncio.IncompleteReadError, OSError):
                return
            if isinstance(event, Report):
                is_idle = event.num_held == 0 and event.num_commands == self._num_commands
                self._silent_since = None if is_idle else self._clock()
            yield event

    def end_if_stuck(self, step_timeout_s: float) -> None:
        """A slow step is merely busy. Only one past its limit, or a stopped process, is stuck."""
        if not is_frozen(self._process):
            self._last_unfrozen = self._clock()
        if self._clock() - self._last_unfrozen >= _FROZEN_S:
            self._kill_reason = "was frozen"
        elif self.step_s > step_timeout_s:
            self._kill_reason = f"spent more than --step-timeout ({step_timeout_s:g} s) on a step"
        if self._kill_reason or self._process.returncode is not None:
            signal_child(self._process, signal.SIGKILL)
            # A process stuck in a driver may not die, and one that died may have shared its socket.
            self._writer.transport.abort()

    async def close(self) -> str:
        """Ends the process, and says what became of it."""
        self._writer.transport.abort()
        signal_child(self._process, signal.SIGKILL)
        try:
            code = await asyncio.wait_for(self._process.wait(), 5)
        except TimeoutError:
            return "does not respond to being killed"
        return self._kill_reason or describe_exit(code)
