"""How much each key stores, counted from its records so that all gateways agree."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from stanchion_gateway.batches.records import Batch, File, Records, now
from stanchion_shared.errors import Problem, RequestError

_LEAST_BYTES = 4096  # for a file or a batch, so that their number is bounded too


class _Charge(NamedTuple):
    num_bytes: int
    until: float
    is_final: bool


class Quota:
    def __init__(self, files: Records[File], batches: Records[Batch], max_bytes: int) -> None:
        self._files = files
        self._batches = batches
        self._max_bytes = max_bytes
        self._known: dict[str, dict[str, _Charge]] = {}  # by tenant and id

    async def require_room(self, tenant: str, latest: Mapping[str, int] | None = None) -> int:
        """Returns how many bytes the key may still store, unless it is beyond its quota.

        `latest` gives sizes, by id, that are newer than the records.
        """
        known, charges = self._known.get(tenant, {}), {}
        for records in (self._files, self._batches):
            for record_id in await records.ids(tenant):
                if (charge := known.get(record_id)) and charge.is_final:
                    charges[record_id] = charge
                    continue
                try:
                    charges[record_id] = _charge(await records.get(tenant, record_id))
                except RequestError as error:
                    if error.problem.status >= 500:  # the others are gone, or in another format
                        raise
        for record_id, size in (latest or {}).items():
            charges[record_id] = _Charge(size, math.inf, is_final=False)
        self._known[tenant], moment = charges, now()
        live = (charge for charge in charges.values() if charge.until > moment)
        room = self._max_bytes - sum(max(charge.num_bytes, _LEAST_BYTES) for charge in live)
        if room < 0:
            message = (
                f"This key's files and results may take {self._max_bytes} bytes, which is not "
                "enough; delete files, or start the server with a larger --max-stored-bytes."
            )
            raise RequestError(Problem(403, "storage_quota_exceeded", message))
        return room


def _charge(record: File | Batch) -> _Charge:
    if isinstance(record, File):
        size = record.num_bytes or record.num_received_bytes
        return _Charge(size, record.expires_at, is_final=record.num_bytes is not None)
    # The results of a batch that has ended are counted as its files.
    size = len(msgspec.json.encode(record)) + (0 if record.has_ended else record.num_result_bytes)
    return _Charge(size, math.inf, is_final=record.has_ended)
