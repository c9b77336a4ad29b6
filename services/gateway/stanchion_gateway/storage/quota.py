"""How much each key stores, counted from the storage so that all gateways agree.

Files and batches are few, and are counted from their records. Responses are many, so each leaves a
receipt: a key whose name has the size and the expiry, which one listing reads for all of them.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from stanchion_gateway.storage.base import Storage
from stanchion_gateway.storage.records import Records, now, tenant_of_token, tenant_token
from stanchion_shared.errors import Problem, RequestError

_LEAST_BYTES = 4096  # for anything that is stored, so that the number of things is bounded too
# Other gateways fill the room too, so it is counted again after this part of it, or this long.
_PART_OF_ROOM = 8
_RECOUNT_S = 60
# But a key with very many things must not keep a gateway counting.
_SLOW_COUNT_S = 0.5
_REST_AFTER_COUNT = 10  # times as long as it took


class Charge(NamedTuple):
    num_bytes: int
    until: float
    is_final: bool


class _Charged(Protocol):
    def charge(self) -> Charge: ...


class Receipt(NamedTuple):
    tenant: str
    id: str
    expires_at: int
    num_bytes: int


@dataclass
class _Count:
    """A key's room when it was last counted, and what this gateway has stored since."""

    room: int
    counted_at: float
    took_s: float
    num_spent_bytes: int = 0

    def will_do_for(self, num_bytes: int) -> bool:
        age_s = time.monotonic() - self.counted_at
        if self.took_s > _SLOW_COUNT_S and age_s < _REST_AFTER_COUNT * self.took_s:
            return True
        return age_s < _RECOUNT_S and self.num_spent_bytes + num_bytes <= self.room // _PART_OF_ROOM


class Quota:
    def __init__(self, storage: Storage, records: Sequence[Records[Any]], max_bytes: int) -> None:
        self._storage = storage
        self._records = records
        self._max_bytes = max_bytes
        self._known: dict[str, dict[str, Charge]] = {}  # by tenant and id
        self._counts: dict[str, _Count] = {}
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def require_room(self, tenant: str, latest: Mapping[str, int] | None = None) -> int:
        """Returns how many bytes the key may still store, unless it is beyond its quota.

        `latest` gives sizes, by id, that are newer than the records.
        """
        self._counts.pop(tenant, None)
        if (room := await self._room(tenant, latest or {})) < 0:
            raise self._exceeded()
        return room

    async def admit(self, tenant: str, num_bytes: int) -> None:
        """As `require_room` for one more thing, but counts only now and then."""
        async with self._locks[tenant]:
            await self._admit(tenant, num_bytes)

    async def add_receipt(self, receipt: Receipt, num_required_bytes: int | None = None) -> None:
        """Before what it stands for, so that whatever a crash leaves behind expires.

        Room is required once more, since all that were admitted together were shown the same.
        """
        tenant, record_id, expires_at, num_bytes = receipt
        async with self._locks[tenant]:
            if num_required_bytes is not None:
                await self._admit(tenant, num_required_bytes)
            if count := self._counts.get(tenant):
                count.num_spent_bytes += max(num_bytes, _LEAST_BYTES)
            key = f"{_receipts_of(tenant)}.{record_id}.{expires_at}.{num_bytes}"
            await self._storage.put(key, b"")

    async def remove_receipts(self, tenant: str, record_id: str) -> None:
        await self._storage.delete_under(f"{_receipts_of(tenant)}.{record_id}")

    async def expired(self) -> set[tuple[str, str]]:
        """The tenant and id of each thing whose receipt has run out."""
        receipts, moment = map(_read_receipt, await self._storage.keys("receipt")), now()
        return await asyncio.to_thread(
            lambda: {(each.tenant, each.id) for each in receipts if each.expires_at <= moment}
        )

    async def _admit(self, tenant: str, num_bytes: int) -> None:
        num_bytes, count = max(num_bytes, _LEAST_BYTES), self._counts.get(tenant)
        if count is None or not count.will_do_for(num_bytes):
            started_at, room = time.monotonic(), await self._room(tenant, {})
            ended_at = time.monotonic()
            count = self._counts[tenant] = _Count(room, ended_at, ended_at - started_at)
        if count.num_spent_bytes + num_bytes > count.room:
            raise self._exceeded()

    async def _room(self, tenant: str, latest: Mapping[str, int]) -> int:
        charges, moment = await self._of_records(tenant), now()
        live = {id_: each.num_bytes for id_, each in charges.items() if each.until > moment}
        sizes = Counter({**live, **latest})

        def total(keys: list[str]) -> int:
            for receipt in map(_read_receipt, keys):
                if receipt.expires_at > moment:
                    sizes[receipt.id] += receipt.num_bytes
            return sum(max(size, _LEAST_BYTES) for size in sizes.values())

        keys = await self._storage.keys(_receipts_of(tenant))
        return self._max_bytes - await asyncio.to_thread(total, keys)

    def _exceeded(self) -> RequestError:
        message = (
            f"This key's files, results and stored responses may take {self._max_bytes} bytes, "
            "which is not enough; delete some, or start the server with a larger "
            "--max-stored-bytes."
        )
        return RequestError(Problem(403, "storage_quota_exceeded", message))

    async def _of_records(self, tenant: str) -> dict[str, Charge]:
        known, charges = self._known.get(tenant, {}), {}
        for records in self._records:
            for record_id in await records.ids(tenant):
                if (charge := known.get(record_id)) and charge.is_final:
                    charges[record_id] = charge
                    continue
                try:
                    record: _Charged = await records.get(tenant, record_id)
                    charges[record_id] = record.charge()
                except RequestError as error:
                    if error.problem.status >= 500:  # the others are gone, or in another format
                        raise
        self._known[tenant] = charges
        return charges


def _read_receipt(key: str) -> Receipt:
    _, token, record_id, expires_at, num_bytes = key.split(".")
    return Receipt(tenant_of_token(token), record_id, int(expires_at), int(num_bytes))


def _receipts_of(tenant: str) -> str:
    return f"receipt.{tenant_token(tenant)}"
