"""Gives the workers that share a device shares of one size, whenever each of them starts.

The memory that is free says little to an engine that starts beside the others' pools. So the first
one's size holds for as long as any of them lives.
"""

import fcntl
import logging
import os
from typing import TextIO

from stanchion_shared.process import machine
from stanchion_worker.machine_records import open_record, read_record, write_record

log = logging.getLogger(__name__)

_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")

# An engine holds a shared lock until its process ends, however it ends.
_locked: list[TextIO] = []


def agree_on_share(proposal: int, *key: object) -> int:
    """In bytes, among the engines that see the same devices and give the same key."""
    devices = [os.environ.get(name) for name in _DEVICE_VARIABLES]
    try:
        record = open_record("pools", machine.boot_id(), devices, *key)
        _locked.append(record)
        if _is_first(record):
            write_record(record, str(proposal))
        fcntl.flock(record, fcntl.LOCK_SH)  # waits until the first has written
        return int(read_record(record) or proposal)
    except OSError as error:
        log.warning(
            "The workers cannot agree on their KV pools (%s), so one that starts late gets less; "
            "set HF_ASSETS_CACHE to a writable folder, or give --kv-cache-memory",
            error,
        )
        return proposal


def _is_first(record: TextIO) -> bool:
    try:
        fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
