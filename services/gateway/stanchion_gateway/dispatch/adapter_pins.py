"""Keeps stored work to the adapters that it began with, whatever their names come to mean."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from stanchion_shared.wire.adapters import NamedAdapter

# Stores an adapter unless its name has one already, and returns the one that the name then has.
SavePin = Callable[[NamedAdapter], Awaitable[NamedAdapter]]


class AdapterPins:
    def __init__(self, pinned: Iterable[NamedAdapter], save: SavePin | None = None) -> None:
        self._pinned = {each.name: each for each in pinned}
        self._save = save
        self._saving = asyncio.Lock()

    def get(self, name: str) -> NamedAdapter | None:
        return self._pinned.get(name)

    async def pin(self, found: NamedAdapter) -> NamedAdapter:
        """Returns the first adapter that was found under its name, once that is stored."""
        async with self._saving:
            if found.name not in self._pinned:
                self._pinned[found.name] = await self._save(found) if self._save else found
        return self._pinned[found.name]
