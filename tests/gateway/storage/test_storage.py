"""One contract for both kinds of storage."""

import random

import pytest

from stanchion_gateway.storage.base import ABSENT, ConflictError
from stanchion_gateway.storage.blobs import read_blob, write_blob
from tests.gateway.storage.streams import join, pieces


async def test_a_write_at_a_stale_revision_is_refused(storage):
    assert (await storage.get("a.b"), await storage.keys("a")) == (None, [])
    await storage.put("a.b", b"1", revision=ABSENT)
    first = await storage.get("a.b")
    await storage.put("a.b", b"2", revision=first.revision)
    for revision in (ABSENT, first.revision):
        with pytest.raises(ConflictError):
            await storage.put("a.b", b"3", revision=revision)
    assert (await storage.get("a.b")).value == b"2"


async def test_a_large_blob_comes_back_and_is_deleted_alone(storage):
    content = random.Random(0).randbytes(2**20 + 5)
    size = await write_blob(storage, "a.b", pieces(content[:7], content[7:]))
    await storage.put("a.bc.0", b"neighbour")
    assert await join(read_blob(storage, "a.b", size)) == content
    await storage.delete_under("a.b")
    assert await storage.keys("a") == ["a.bc.0"]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["jetstream"], indirect=True)
async def test_a_listing_goes_on_beyond_the_first_page(storage):
    keys = sorted(f"a.{number}" for number in range(100_500))
    await storage.put(keys[0], b"")
    for key in keys[1:-1]:
        await storage._bus.client.publish(f"stanchion-batches.{key}", b"")
    await storage.put(keys[-1], b"")
    assert await storage.keys("a") == keys
