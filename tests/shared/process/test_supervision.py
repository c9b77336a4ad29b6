import asyncio
import io
import signal
import subprocess
import sys

import msgspec
import pytest

from stanchion_shared.process import supervision
from stanchion_shared.process.framing import frame, read_frame, receive_frame


async def test_a_child_that_keeps_dying_is_replaced_ever_later_until_it_runs_well(monkeypatch):
    uptimes, delays, firsts, now = iter([0, 0, 0, 0, 30, 0]), [], [], [0.0]

    async def run(is_first):
        firsts.append(is_first)
        if (uptime_s := next(uptimes, None)) is None:
            return None
        now[0] += uptime_s
        return "died"

    async def sleep(delay_s):
        delays.append(delay_s)

    with monkeypatch.context() as patched:
        patched.setattr(supervision.time, "monotonic", lambda: now[0])
        patched.setattr(supervision.asyncio, "sleep", sleep)
        await supervision.keep_alive("The child", run)
    assert delays == [0, 0.25, 0.5, 1, 0, 0.25]
    assert firsts == [True] + [False] * 6


def test_a_frozen_child_is_killed_and_one_that_only_waits_is_not():
    command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    waiting, frozen = (subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(2))
    with waiting, frozen:
        watchdogs = [supervision.Watchdog(child, 0.1) for child in (waiting, frozen)]
        frozen.send_signal(signal.SIGSTOP)
        assert frozen.wait() == -signal.SIGKILL
    fates = [w.fate(c.returncode) for w, c in zip(watchdogs, (waiting, frozen), strict=True)]
    assert fates == ["exited with status 0", "was frozen"]


@pytest.mark.parametrize("num_bytes", [0, 2, 4, 6])
async def test_a_frame_that_is_cut_short_reads_as_the_end(num_bytes):
    data = frame("whole") + frame("cut short")[:num_bytes]
    blocking, reader = io.BytesIO(data), asyncio.StreamReader()
    reader.feed_data(data)
    reader.feed_eof()
    expected = [msgspec.msgpack.encode("whole"), None]
    assert [read_frame(blocking), read_frame(blocking)] == expected
    assert [await receive_frame(reader), await receive_frame(reader)] == expected


def test_a_strangers_bytes_are_not_taken_for_a_huge_frame():
    assert read_frame(io.BytesIO(b"GET / HTTP/1.1\r\n"), max_bytes=2**28) is None
