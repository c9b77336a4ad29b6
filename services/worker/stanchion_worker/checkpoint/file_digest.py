"""A digest of every byte of a file. A large one is read on all cores, once until it changes."""

import contextlib
import fcntl
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from stanchion_shared.process.machine import available_cores
from stanchion_worker.machine_records import open_record, read_record, write_record

_PIECE_BYTES = 32 * 2**20  # each is hashed on its own, so another size gives other digests
_READ_BYTES = 2**20
_CLOCK_TICK_S = 2  # of the coarsest file systems: a second write within one leaves no trace


def digest_file(path: Path) -> str:
    status, digest = path.stat(), None
    if status.st_size > _PIECE_BYTES and time.time() - status.st_ctime > _CLOCK_TICK_S:
        # No program can set the time of the last change back, as `cp -p` does the other one.
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        with (
            contextlib.suppress(OSError),
            open_record("digests", str(path.resolve()), *version) as record,
        ):
            fcntl.flock(record, fcntl.LOCK_EX)  # workers and ranks start together, and one reads
            if (digest := read_record(record)) is None:
                digest = _read_digest(path)
                write_record(record, digest)
    return digest or _read_digest(path)


def _read_digest(path: Path) -> str:
    with path.open("rb") as file, ThreadPoolExecutor(available_cores()) as threads:
        starts = range(0, os.fstat(file.fileno()).st_size, _PIECE_BYTES)
        pieces = threads.map(partial(_digest_piece, file.fileno()), starts)
        return hashlib.sha256(b"".join(pieces)).hexdigest()


def _digest_piece(descriptor: int, start: int) -> bytes:
    digest = hashlib.sha256()
    for offset in range(start, start + _PIECE_BYTES, _READ_BYTES):
        digest.update(os.pread(descriptor, _READ_BYTES, offset))
    return digest.digest()
