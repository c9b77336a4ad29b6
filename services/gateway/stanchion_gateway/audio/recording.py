"""An uploaded file's samples, which a process of its own decodes a little ahead of need."""

import asyncio
import socket
import subprocess
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from importlib.util import find_spec
from typing import BinaryIO

import msgspec

from stanchion_gateway.audio.audio_errors import invalid_audio
from stanchion_gateway.audio.decoder_link import ORDER, End, Piece
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem, RequestError, unavailable
from stanchion_shared.process.children import start_blocking_child
from stanchion_shared.process.framing import receive_frame

SAMPLE_BYTES = 2
MAX_DECODERS = 64
MAX_SILENCE_S = 60.0  # of a decoder whose samples are awaited
_AHEAD_BYTES = 2**19  # asyncio buffers twice this, which is a window
_NO_PYAV = Problem(
    501,
    "audio_not_installed",
    "This server cannot read audio, since its gateway lacks PyAV; install stanchion[audio].",
)
_decode_piece = msgspec.msgpack.Decoder(Piece).decode


class Recording:
    """Mono little-endian int16, read from start to end."""

    def __init__(self, pieces: asyncio.StreamReader, on_end: Callable[[], None]) -> None:
        self._pieces = pieces
        self._on_end = on_end
        self._samples = bytearray()
        self._has_ended = False
        self.position = 0  # in samples
        self.warnings: list[str] = []

    async def peek(self, num_samples: int) -> bytes:
        """Fewer only if the file ends there, and is whole."""
        while len(self._samples) < num_samples * SAMPLE_BYTES and not self._has_ended:
            match await self._next_piece():
                case bytes() as samples:
                    self._samples += samples
                case End(Problem() as problem):
                    raise RequestError(problem)
                case End(warnings=warnings):
                    self._has_ended, self.warnings = True, warnings
                    self._on_end()
        return bytes(self._samples[: num_samples * SAMPLE_BYTES])

    def advance(self, num_samples: int) -> None:
        """Over samples that have been peeked at, and no further."""
        num_samples = min(num_samples, len(self._samples) // SAMPLE_BYTES)
        del self._samples[: num_samples * SAMPLE_BYTES]
        self.position += num_samples

    async def _next_piece(self) -> Piece:
        try:
            async with asyncio.timeout(MAX_SILENCE_S):
                body = await receive_frame(self._pieces)
        except TimeoutError:
            raise invalid_audio("takes too long to decode; export it again") from None
        if body is None:
            raise invalid_audio("crashed its decoder; export it again, or in another format")
        piece: Piece = _decode_piece(body)
        return piece


class _ForkServer:
    def __init__(self) -> None:
        self.process, self.link = start_blocking_child("stanchion_gateway.audio.decoder_process")
        self.link.setblocking(False)
        weakref.finalize(self, _end, self.process, self.link)


def _end(process: subprocess.Popen[bytes], link: socket.socket) -> None:
    link.close()
    process.kill()
    process.wait()


class Decoders:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._places = asyncio.Semaphore(MAX_DECODERS)
        self._server: _ForkServer | None = None

    @asynccontextmanager
    async def open(self, file: BinaryIO, rate: int) -> AsyncIterator[Recording]:
        """The decoder ends with the block, or sooner with the file."""
        await self._take_place()
        with ExitStack() as decoder:
            decoder.callback(self._places.release)
            ours, theirs = socket.socketpair()
            with theirs:
                pieces, writer = await asyncio.open_connection(sock=ours, limit=_AHEAD_BYTES)
                decoder.callback(writer.close)
                self._order(ORDER.pack(rate, self._settings.max_audio_seconds), file, theirs)
            yield Recording(pieces, decoder.close)

    async def _take_place(self) -> None:
        try:
            async with asyncio.timeout(self._settings.queue_timeout):
                await self._places.acquire()
        except TimeoutError:
            message = f"The gateway is already reading {MAX_DECODERS} recordings"
            raise unavailable(message, code="queue_timeout") from None

    def _order(self, order: bytes, file: BinaryIO, link: socket.socket) -> None:
        descriptors = [file.fileno(), link.fileno()]
        if self._server:
            try:
                socket.send_fds(self._server.link, [order], descriptors)
                return
            except OSError:  # it has died, or has long stopped reading
                self._server = None
        if find_spec("av") is None:
            raise RequestError(_NO_PYAV)
        self._server = _ForkServer()
        socket.send_fds(self._server.link, [order], descriptors)
