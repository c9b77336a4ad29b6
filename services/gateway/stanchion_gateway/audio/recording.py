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
from stanchion_gateway.audio.decoder_link import (
    PACKED_ORDER,
    SAMPLE_BYTES,
    Order,
    Piece,
    Refusal,
    Survey,
)
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem, RequestError, unavailable
from stanchion_shared.process.children import start_blocking_child
from stanchion_shared.process.framing import receive_frame
from stanchion_shared.wire.speech import SpeechTraits

MAX_DECODERS = 64
MAX_SILENCE_S = 60.0  # of a decoder whose samples are awaited
_AHEAD_BYTES = 2**19  # asyncio buffers twice this, which is a window
_NO_PYAV = Problem(
    501,
    "audio_not_installed",
    "This server cannot read audio, since its gateway lacks PyAV; install stanchion[audio].",
)
_decode_piece = msgspec.msgpack.Decoder(Piece).decode


def hop_of(traits: SpeechTraits) -> int:
    """Samples between the frames of a spectrogram, of which a timestamp counts two."""
    return round(traits.sample_rate * traits.seconds_per_timestamp / 2)


class Recording:
    def __init__(
        self, survey: Survey, pieces: asyncio.StreamReader, on_end: Callable[[], None]
    ) -> None:
        self.survey = survey
        self._pieces = pieces
        self._on_end = on_end
        self._start = 0  # of the samples that are held
        self._samples = bytearray()

    async def read(self, start: int, stop: int) -> bytes:
        """Up to the file's end, if that is sooner. What lies before `start` is forgotten."""
        stop = min(stop, self.survey.num_samples)
        while self._num_received < stop:
            piece = await _next_piece(self._pieces)
            assert isinstance(piece, bytes)
            self._samples += piece
        if self._num_received == self.survey.num_samples:
            self._on_end()
        del self._samples[: (start - self._start) * SAMPLE_BYTES]
        self._start = start
        return bytes(self._samples[: (stop - start) * SAMPLE_BYTES])

    @property
    def _num_received(self) -> int:
        return self._start + len(self._samples) // SAMPLE_BYTES


async def _next_piece(pieces: asyncio.StreamReader) -> bytes | Survey:
    try:
        async with asyncio.timeout(MAX_SILENCE_S):
            body = await receive_frame(pieces)
    except TimeoutError:
        raise invalid_audio("takes too long to decode; export it again") from None
    if body is None:
        raise invalid_audio("crashed its decoder; export it again, or in another format")
    piece: Piece = _decode_piece(body)
    if isinstance(piece, Refusal):
        raise RequestError(piece.problem)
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
    async def open(self, file: BinaryIO, traits: SpeechTraits) -> AsyncIterator[Recording]:
        """Enters once all of the file is known to be sound. Its decoder ends with its samples."""
        spectrogram = hop_of(traits), traits.fft_size, traits.num_mel_bins
        max_seconds = self._settings.max_audio_seconds
        order = Order(traits.sample_rate, max_seconds, traits.window_samples, *spectrogram)
        await self._take_place()
        with ExitStack() as decoder:
            decoder.callback(self._places.release)
            ours, theirs = socket.socketpair()
            with theirs:
                pieces, writer = await asyncio.open_connection(sock=ours, limit=_AHEAD_BYTES)
                decoder.callback(writer.close)
                self._order(PACKED_ORDER.pack(*order), file, theirs)
            while not isinstance(survey := await _next_piece(pieces), Survey):
                pass
            yield Recording(survey, pieces, decoder.close)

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
