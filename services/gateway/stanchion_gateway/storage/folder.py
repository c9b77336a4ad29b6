"""Storage in one SQLite database under `--data-dir`."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stanchion_gateway.storage.base import ABSENT, ConflictError, Entry, storage_unavailable

_SETUP = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, revision INTEGER, value BLOB);
"""
_INSERT = "INSERT INTO entries VALUES (:key, 1, :value) ON CONFLICT DO"
_CHANGE = "SET revision = revision + 1, value = :value"
_UNDER = "key > :prefix || '.' AND key < :prefix || '/'"  # the slash sorts right after the dot


class FolderStorage:
    """Creates nothing until the first write, so a server that runs no batches needs no folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "batches.sqlite"
        self._database: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "storage")

    async def get(self, key: str) -> Entry | None:
        rows = await self._run("SELECT value, revision FROM entries WHERE key = :key", key=key)
        return Entry(*rows[0]) if rows else None

    async def put(self, key: str, value: bytes, *, revision: int | None = None) -> None:
        if revision is None:
            statement = f"{_INSERT} UPDATE {_CHANGE}"
        elif revision == ABSENT:
            statement = f"{_INSERT} NOTHING"
        else:
            statement = f"UPDATE entries {_CHANGE} WHERE key = :key AND revision = :revision"
        if not await self._run(f"{statement} RETURNING 1", key=key, value=value, revision=revision):
            raise ConflictError(key)

    async def keys(self, prefix: str) -> list[str]:
        statement = f"SELECT key FROM entries WHERE {_UNDER} ORDER BY key"
        return [key for (key,) in await self._run(statement, prefix=prefix)]

    async def delete(self, key: str) -> None:
        await self._run("DELETE FROM entries WHERE key = :key", key=key)

    async def delete_under(self, prefix: str) -> None:
        await self._run(f"DELETE FROM entries WHERE {_UNDER}", prefix=prefix)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown()

    async def _run(self, statement: str, **values: object) -> list[Any]:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._execute, statement, values))
        except (sqlite3.Error, OSError) as error:
            raise storage_unavailable(f"the server cannot use its --data-dir ({error})") from None

    def _execute(self, statement: str, values: dict[str, object]) -> list[Any]:
        if self._database is None:
            if not statement.startswith("INSERT") and not self._path.exists():
                return []
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)  # it holds users' prompts
            database = sqlite3.connect(self._path, isolation_level=None)
            database.executescript(_SETUP)
            self._database = database
        return self._database.execute(statement, values).fetchall()

    def _close(self) -> None:
        if self._database is not None:
            self._database.close()
