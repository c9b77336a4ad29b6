"""What both kinds of storage offer: small values under dotted keys, and compare-and-set."""

from typing import NamedTuple, Protocol

from stanchion_shared.errors import Problem, RequestError, unavailable

ABSENT = 0  # the revision of a key that has no value


class Entry(NamedTuple):
    value: bytes
    revision: int


class ConflictError(Exception):
    """Someone else wrote the key first."""


class MissingDataError(Exception):
    """A blob was deleted while it was needed."""


class StorageFullError(RequestError):
    def __init__(self, cause: str) -> None:
        message = (
            f"The server's storage is full ({cause}); delete files or responses, cancel batches, "
            "or give the server more space."
        )
        super().__init__(Problem(507, "storage_full", message))


def storage_unavailable(cause: str) -> RequestError:
    return unavailable(
        f"Files, batches and stored responses are unavailable: {cause}.", code="storage_unavailable"
    )


class Storage(Protocol):
    """Any method may raise `storage_unavailable`. A write that did so may still have happened.

    A little space is held in reserve, so that a full storage can still be put in order.
    """

    async def get(self, key: str) -> Entry | None: ...

    async def put(
        self, key: str, value: bytes, *, revision: int | None = None, is_bulk: bool = False
    ) -> None:
        """With a `revision`, raises `ConflictError` unless the key is still at it.

        A bulk write raises `StorageFullError` sooner than others: it may not use the reserve.
        """

    async def keys(self, prefix: str) -> list[str]:
        """Those that begin with `prefix` and a dot, sorted."""

    async def delete(self, key: str) -> None: ...

    async def delete_under(self, prefix: str) -> None: ...

    async def close(self) -> None: ...
