import asyncio
from pathlib import Path

import msgspec
import psutil
import pytest
import uvloop

from stanchion_shared.process.children import start_linked_child
from stanchion_shared.process.framing import receive_frame
from tests.harness.servers import wait_until


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "interrupt", [lambda w: w.write(b"late"), lambda w: w.transport.abort()], ids=["write", "abort"]
)
def test_what_a_child_said_before_it_died_is_read(run, interrupt, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))

    async def hear():
        child, reader, writer = await start_linked_child("last_words")
        writer.write(b"?")
        await asyncio.sleep(0)  # uvloop writes once the loop turns
        # The event loop stands still meanwhile, as it does on a busy machine.
        wait_until(lambda: is_dead(child.pid), "the child's death")
        interrupt(writer)
        frames = [await receive_frame(reader), await receive_frame(reader)]
        writer.close()
        await child.wait()
        return frames

    assert run(hear()) == [msgspec.msgpack.encode("last words"), None]
