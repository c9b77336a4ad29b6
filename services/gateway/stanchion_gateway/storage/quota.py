"""How much each key stores, counted from the storage so that all gateways agree.

Files and batches are few, and are counted from their records. Responses are many, so each leaves a
receipt: a key whose name has the size and the expiry, which one listing reads for all of them.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from stanchion_gateway.storage.base import Storage
from stanchion_gateway.storage.records import Records, now, tenant_of_token, tenant_token
from stanchion_shared.errors import Problem, RequestError

_LEAST_BYTES = 4096  # for anything that is stored, so that the number of things is bounded too
# Other gateways fill the room too, so it is counted again after this part of it, or this long.
_PART_OF_ROOM = 8
_RECOUNT_S = 60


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


class _Allowance(NamedTuple):
    num_bytes: int = -1
    until: float = 0


class Quota:
    def __init__(self, storage: Storage, records: Sequence[Records[Any]], max_bytes: int) -> None:
        self._storage = storage
        self._records = records
        self._max_bytes = max_bytes
        self._known: dict[str, dict[str, Charge]] = {}  # by tenant and id
        self._allowances: dict[str, _Allowance] = {}

    async def require_room(self, tenant: str, latest: Mapping[str, int] | None = None) -> int:
        """Returns how many bytes the key may still store, unless it is beyond its quota.

        `latest` gives sizes, by id, that are newer than the records.
        """
        self._allowances.pop(tenant, None)
        charges = await self._of_records(tenant)
        for record_id, size in (latest or {}).items():
            charges[record_id] = Charge(size, math.inf, is_final=False)
        moment = now()
        sizes = {id_: charge.num_bytes for id_, charge in charges.items() if charge.until > moment}
        for receipt in await self.receipts(tenant):
            if receipt.expires_at > moment:
                sizes[receipt.id] = sizes.get(receipt.id, 0) + receipt.num_bytes
        room = self._max_bytes - sum(max(size, _LEAST_BYTES) for size in sizes.values())
        if room < 0:
            message = (
                f"This key's files, results and stored responses may take {self._max_bytes} bytes, "
                "which is not enough; delete some, or start the server with a larger "
                "--max-stored-bytes."
            )
            raise RequestError(Problem(403, "storage_quota_exceeded", message))
        return room

    async def admit(self, tenant: str, record_id: str, num_bytes: int) -> None:
        """As `require_room` for one more thing, but counts only now and then."""
        allowance = self._allowances.get(tenant, _Allowance())
        if allowance.num_bytes < num_bytes or allowance.until < time.monotonic():
            room = await self.require_room(tenant, {record_id: num_bytes})
            allowance = _Allowance(room // _PART_OF_ROOM, time.monotonic() + _RECOUNT_S)
        self._allowances[tenant] = allowance
        self._spend(tenant, _LEAST_BYTES)

    async def add_receipt(self, receipt: Receipt) -> None:
        """Before what it stands for, so that whatever a crash leaves behind expires."""
        tenant, record_id, expires_at, num_bytes = receipt
        self._spend(tenant, num_bytes)
        await self._storage.put(f"{_receipts_of(tenant)}.{record_id}.{expires_at}.{num_bytes}", b"")

    async def remove_receipts(self, tenant: str, record_id: str) -> None:
        await self._storage.delete_under(f"{_receipts_of(tenant)}.{record_id}")

    async def receipts(self, tenant: str | None = None) -> list[Receipt]:
        keys = await self._storage.keys("receipt" if tenant is None else _receipts_of(tenant))
        return [
            Receipt(tenant_of_token(token), record_id, int(expires_at), int(num_bytes))
            for _, token, record_id, expires_at, num_bytes in (key.split(".") for key in keys)
        ]

    def _spend(self, tenant: str, num_bytes: int) -> None:
        if allowance := self._allowances.get(tenant):
            self._allowances[tenant] = allowance._replace(num_bytes=allowance.num_bytes - num_bytes)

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
        self._known[tenant] = charges.copy()
        return charges


def _receipts_of(tenant: str) -> str:
    return f"receipt.{tenant_token(tenant)}"
