"""One value that all the gateways share."""

from dataclasses import dataclass

from stanchion_gateway.storage.base import ABSENT, ConflictError, Storage


@dataclass(frozen=True)
class StoredCell:
    storage: Storage
    key: str

    async def read(self) -> tuple[bytes | None, int]:
        """The value and its revision."""
        return await self.storage.get(self.key) or (None, ABSENT)

    async def replace(self, value: bytes, revision: int) -> bool:
        """False if someone else has written it since that revision."""
        try:
            await self.storage.put(self.key, value, revision=revision)
        except ConflictError:
            return False
        return True
