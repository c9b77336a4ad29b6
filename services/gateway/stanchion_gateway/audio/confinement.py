"""Runs one file's decoder, within limits on its memory, its time and what it may open."""

import os
import resource
import socket
import sys
import threading
from contextlib import suppress

from stanchion_gateway.audio.audio_errors import invalid_audio
from stanchion_gateway.audio.decoder_link import Order, Piece, Refusal
from stanchion_gateway.audio.survey import send_file
from stanchion_shared.errors import RequestError
from stanchion_shared.process.framing import frame

_MAX_MEMORY = 2**29
_MIN_SPEED = 20  # seconds of audio in one of the processor's, which is far below any real file's


def decode_confined(order: Order, file_descriptor: int, link_descriptor: int) -> None:
    """It waits whenever the link is full, and ends the process when the gateway closes that."""

    def send(piece: Piece) -> None:
        link.sendall(frame(piece))

    link = socket.socket(fileno=link_descriptor)
    threading.Thread(target=_exit_when_unwanted, args=(link,), daemon=True).start()
    _set_limits(order.max_seconds)
    with suppress(ConnectionError), os.fdopen(file_descriptor, "r+b") as file:
        try:
            send_file(file, order, send)
        except RequestError as error:
            send(Refusal(error.problem))
        except MemoryError:
            send(Refusal(invalid_audio("takes too much memory to decode; export it again").problem))


def _exit_when_unwanted(link: socket.socket) -> None:
    with suppress(OSError):
        link.recv(1)
    os._exit(0)


def _set_limits(max_seconds: int) -> None:
    limits = {
        resource.RLIMIT_NOFILE: 0,  # no other file or socket can be opened
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: 30 + max_seconds // _MIN_SPEED,
    }
    if sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = _MAX_MEMORY
    for kind, limit in limits.items():
        with suppress(ValueError):  # the operator's own is lower
            resource.setrlimit(kind, (limit, limit))
