"""Imports PyAV once, and forks a decoder for each file, which is then ready in a millisecond.

The gateway sends an `ORDER`, with the file and a socket. The decoder writes `Piece`s to that, and
waits whenever it is full.
"""

import os
import resource
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress

from stanchion_gateway.audio.audio_errors import invalid_audio
from stanchion_gateway.audio.decoder_link import ORDER, End, Piece
from stanchion_gateway.audio.decoding import decode
from stanchion_shared.errors import RequestError
from stanchion_shared.process.children import link_to_parent
from stanchion_shared.process.framing import frame

_PIECE_BYTES = 2**16
_MAX_MEMORY = 2**29
_MIN_SPEED = 20  # seconds of audio in one of the processor's; real files decode 10 times as fast


def main() -> None:
    os.setsid()  # so that Ctrl-C reaches only the gateway
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps them
    gateway = link_to_parent()
    while True:
        order, descriptors, _, _ = socket.recv_fds(gateway, ORDER.size, 2)
        if not order:
            return
        if os.fork() == 0:
            try:
                gateway.close()
                _serve(*descriptors, *ORDER.unpack(order))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _serve(file_descriptor: int, link_descriptor: int, rate: int, max_seconds: int) -> None:
    link = socket.socket(fileno=link_descriptor)
    threading.Thread(target=_exit_when_unwanted, args=(link,), daemon=True).start()
    _confine(max_seconds)
    pending, end = bytearray(), End()
    with suppress(ConnectionError), os.fdopen(file_descriptor, "r+b") as file:
        try:
            for samples in decode(file, rate, max_seconds, end.warnings.append):
                pending += samples
                if len(pending) >= _PIECE_BYTES:
                    _send(link, bytes(pending))
                    pending.clear()
            _send(link, bytes(pending))
        except RequestError as error:
            end.problem = error.problem
        except MemoryError:
            end.problem = invalid_audio("takes too much memory to decode; export it again").problem
        _send(link, end)


def _send(link: socket.socket, piece: Piece) -> None:
    link.sendall(frame(piece))


def _exit_when_unwanted(link: socket.socket) -> None:
    with suppress(OSError):
        link.recv(1)
    os._exit(0)


def _confine(max_seconds: int) -> None:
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


if __name__ == "__main__":
    main()
