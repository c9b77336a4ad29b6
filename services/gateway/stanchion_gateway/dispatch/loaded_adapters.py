"""The adapters that admins have loaded and unloaded, laid over those of `--lora-modules`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Protocol

import msgspec

from stanchion_shared.wire.adapters import NamedAdapter

Adapters = Mapping[str, NamedAdapter]  # by name


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """To one name. It lapses if `--lora-modules` comes to give that name another path."""

    loaded: NamedAdapter | None = None  # None: it was unloaded
    # What `--lora-modules` gave then. Not a digest, which a restarted worker may find changed.
    hidden_source: str | None = None


Changes = dict[str, Change]


def changed(configured: Adapters, changes: Changes) -> dict[str, NamedAdapter]:
    adapters = dict(configured)
    for name, change in changes.items():
        if name in configured and configured[name].adapter.source != change.hidden_source:
            continue
        adapters.pop(name, None)
        if change.loaded:
            adapters[name] = change.loaded
    return adapters


class Cell(Protocol):
    """Either method may raise `RequestError`."""

    async def read(self) -> tuple[bytes | None, int]: ...

    async def replace(self, value: bytes, revision: int) -> bool: ...


class LoadedAdapters:
    """With a cell, `changes` is a copy of what that holds. Without, they end with the process."""

    def __init__(self, cell: Cell | None) -> None:
        self.changes: Changes = {}
        self.is_known = cell is None
        self._cell = cell
        self._turn = asyncio.Lock()  # or a slow read could undo a newer one

    async def reread(self) -> None:
        async with self._turn:
            try:
                revision, is_lost = await self._read()
                if is_lost:
                    await self._write(self.changes, revision)
            finally:
                self.is_known = True  # a fleet without storage has no changes

    async def update(self, edit: Callable[[Changes], Changes]) -> None:
        """`edit` is given the latest changes, again if another gateway wrote meanwhile."""
        async with self._turn:
            while True:
                revision, _ = await self._read()
                if await self._write(edit(self.changes), revision):
                    return

    async def _read(self) -> tuple[int, bool]:
        """Returns the revision, and whether NATS has lost the changes with its store."""
        value, revision = await self._cell.read() if self._cell else (None, 0)
        if value is not None:
            self.changes = msgspec.json.decode(value, type=Changes)
        return revision, value is None and bool(self.changes)

    async def _write(self, changes: Changes, revision: int) -> bool:
        if self._cell and not await self._cell.replace(msgspec.json.encode(changes), revision):
            return False
        self.changes = changes
        return True
