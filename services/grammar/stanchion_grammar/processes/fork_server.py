"""The fork server's own side: `python -m` runs this, and it forks a process for each socket."""

import contextlib
import fcntl
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable

from stanchion_grammar.processes.jobs import FORK, Bug, Reply
from stanchion_shared.process.framing import frame, read_frame
from stanchion_shared.process.heap import release_free_memory

Handler = Callable[[bytes], Reply]


def main(module: str, control_fd: int) -> None:
    """`module` has a function `handle`, which takes an encoded job and returns its reply."""
    _end_with_parent()
    handle: Handler = importlib.import_module(module).handle
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    control = socket.socket(fileno=control_fd)
    while True:
        # A collection in a fork would otherwise copy every page that holds an object.
        gc.freeze()
        command, fds, _, _ = socket.recv_fds(control, 1, 1)
        if not command:
            os.killpg(0, signal.SIGKILL)
        with socket.socket(fileno=fds[0]) as channel:
            if command != FORK:
                _serve(channel, handle)
                release_free_memory()
            elif os.fork() == 0:
                try:
                    control.close()
                    # xgrammar's warnings quote the grammar, which must stay out of the logs.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
                    _serve(channel, handle)
                finally:
                    os._exit(0)


def _serve(channel: socket.socket, handle: Handler) -> None:
    channel.setblocking(True)
    with contextlib.suppress(ConnectionError), channel.makefile("rb") as reader:
        channel.sendall(frame(os.getpid()))
        while job := read_frame(reader):
            try:
                reply = handle(job)
            except Exception as error:
                frames = traceback.format_tb(error.__traceback__, limit=-10)
                reply = Bug("".join(frames) + type(error).__name__)
            channel.sendall(frame(reply))


def _end_with_parent() -> None:
    """Has the kernel send SIGIO to this process and its forks when standard input closes.

    On Linux that ends them whatever they are doing. Elsewhere, `main` sees its socket close.
    """
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
