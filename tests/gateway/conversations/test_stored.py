"""Stored responses, in both kinds of storage."""

import asyncio
import os

import pytest

from stanchion_gateway.conversations.stored import StoredResponse, StoredResponses
from stanchion_gateway.storage.base import ConflictError, StorageFullError, storage_unavailable
from stanchion_gateway.storage.quota import Quota
from stanchion_gateway.storage.records import now
from stanchion_shared.errors import RequestError


@pytest.fixture
def stored(storage):
    return StoredResponses(storage, Quota(storage, [], 2**20))


def new_record(ttl_s=60, **fields):
    return StoredResponse(
        id=StoredResponse.new_id(), tenant="a", expires_at=now() + ttl_s, **fields
    )


async def all_keys(storage):
    kinds = "response", "document", "receipt", "claim"
    return [key for kind in kinds for key in await storage.keys(kind)]


@pytest.mark.parametrize("size", [10, 300_000])
async def test_a_document_is_written_once(stored, storage, size):
    record, first = new_record(), os.urandom(size)
    await stored.add(record, {"input": first}, 0)
    with pytest.raises(ConflictError):
        await stored.write(record, "input", os.urandom(size))
    assert await stored.read(record, "input") == first
    assert (
        len({key.split(".")[3] for key in await storage.keys(f"document.{record.id}.input")}) <= 1
    )


async def test_what_has_expired_is_hidden_uncounted_and_then_erased(stored, storage):
    lasting, expired = new_record(), new_record(ttl_s=0)
    await stored.add(lasting, {"input": bytes(5000)}, 0)
    keys = await all_keys(storage)
    await stored.add(expired, {"input": bytes(300_000)}, 0, runner="gone")

    assert await stored.find(expired.key) is None
    assert await stored.quota.require_room("a") == 2**20 - 5000
    await stored.expire()
    assert await all_keys(storage) == keys


async def test_one_of_another_version_is_refused_and_left_alone(stored, storage):
    await stored.add(record := new_record(ttl_s=0, version=2), {"input": b"a"}, 0)
    keys = await all_keys(storage)
    await stored.expire()
    assert await all_keys(storage) == keys
    with pytest.raises(RequestError, match="stored in format 2"):
        await stored.find(record.key)


async def test_the_quota_holds_though_it_is_seldom_counted(stored):
    async def add():
        record = new_record()
        await stored.quota.admit("a", 100)
        await stored.add(record, {"input": bytes(100), "output": bytes(50_000)}, 100)

    for _ in range(2**20 // 50_100 + 1):
        await add()
    with pytest.raises(RequestError, match="--max-stored-bytes"):
        await add()


async def test_those_admitted_together_do_not_all_get_the_same_room(stored):
    await asyncio.gather(*(stored.quota.admit("a", 400_000) for _ in range(6)))
    adding = (stored.add(new_record(), {"input": bytes(400_000)}, 400_000) for _ in range(6))
    assert (await asyncio.gather(*adding, return_exceptions=True)).count(None) == 2


async def test_a_document_that_does_not_fit_gives_its_space_back(stored, storage, monkeypatch):
    put = storage.put

    async def nearly_full(key, value, **options):
        if key.endswith(".2"):
            raise StorageFullError("a test")
        await put(key, value, **options)

    monkeypatch.setattr(storage, "put", nearly_full)
    with pytest.raises(StorageFullError):
        await stored.write(new_record(), "input", bytes(400_000))
    assert await all_keys(storage) == []


async def test_a_deletion_that_failed_can_be_asked_for_again(stored, storage, monkeypatch):
    async def fail(prefix):
        raise storage_unavailable("a test")

    await stored.add(record := new_record(), {"input": b"a"}, 0)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "delete_under", fail)
        with pytest.raises(RequestError):
            await stored.erase(record.key)
    assert await stored.find(record.key) == record
