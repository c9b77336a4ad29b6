"""Numbers the workers that separate commands start on one machine, by locks in the hub's cache."""

import fcntl
import logging
import time
from typing import TextIO

from stanchion_shared.process import machine
from stanchion_worker.machine_records import open_record, read_record, write_record

log = logging.getLogger(__name__)

_POLL_S = 0.05

# An engine holds its lock until its process ends, so its replacement finds that index free.
_locked: list[TextIO] = []


def claim_index(num_workers: int, *key: object, patience_s: float = 2) -> int | None:
    """The lowest free one among those that give the same key, or None with a logged reason.

    Containers with a cache each would all find 0 free. So 0 counts only once another was taken.
    """

    def open_index(index: int) -> TextIO:
        return open_record("workers", machine.boot_id(), num_workers, index, *key)

    try:
        index = next((each for each in range(num_workers) if _take(open_index(each))), None)
        if index is None:
            reason = f"{num_workers} others are running"
        elif index > 0 or _is_ever_taken(open_index(1), patience_s):
            return index
        else:
            reason = "no other has shown itself in HF_ASSETS_CACHE"
    except OSError as error:
        reason = str(error)
    log.info(
        "This worker is bound to no NUMA node, since it cannot tell which of the %d it is (%s); "
        "--worker-index would say so",
        *(num_workers, reason),
    )
    return None


def _take(record: TextIO) -> bool:
    try:
        fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record.close()
        return False
    _locked.append(record)
    write_record(record, "taken")
    return True


def _is_ever_taken(record: TextIO, patience_s: float) -> bool:
    deadline = time.monotonic() + patience_s
    with record:
        while not (is_taken := read_record(record) is not None) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    return is_taken
