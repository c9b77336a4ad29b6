"""Stored responses, in both kinds of storage."""

import os

import pytest

from stanchion_gateway.conversations.stored import StoredResponse, StoredResponses
from stanchion_gateway.storage.base import ConflictError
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
async def test_a_document_is_written_once(stored, size):
    record, first = new_record(), os.urandom(size)
    await stored.add(record, {"input": first})
    with pytest.raises(ConflictError):
        await stored.write(record, "input", os.urandom(size))
    assert await stored.read(record, "input") == first


async def test_what_has_expired_is_hidden_uncounted_and_then_erased(stored, storage):
    lasting, expired = new_record(), new_record(ttl_s=0)
    await stored.add(lasting, {"input": bytes(5000)})
    keys = await all_keys(storage)
    await stored.add(expired, {"input": bytes(300_000)}, runner="gone")

    assert await stored.find(expired.key) is None
    assert await stored.quota.require_room("a") == 2**20 - 5000
    await stored.expire()
    assert await all_keys(storage) == keys


async def test_one_of_another_version_is_refused_and_left_alone(stored, storage):
    await stored.add(record := new_record(ttl_s=0, version=2), {"input": b"a"})
    keys = await all_keys(storage)
    await stored.expire()
    assert await all_keys(storage) == keys
    with pytest.raises(RequestError, match="stored in format 2"):
        await stored.find(record.key)


async def test_the_quota_holds_though_it_is_seldom_counted(stored):
    async def add():
        record = new_record()
        await stored.quota.admit("a", record.id, 100)
        await stored.add(record, {"input": bytes(100), "output": bytes(50_000)})

    for _ in range(2**20 // 50_100 + 1):
        await add()
    with pytest.raises(RequestError, match="--max-stored-bytes"):
        await add()
