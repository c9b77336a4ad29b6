"""Storage in one SQLite database under `--data-dir`.

SQLite needs free space even to delete, since every change goes to its log first. So a file beside
the database holds a reserve, and deletions go in steps that fit into it.
"""

import asyncio
import errno
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from stanchion_gateway.storage.base import (
    ABSENT,
    ConflictError,
    Entry,
    StorageFullError,
    storage_unavailable,
)

Value = TypeVar("Value")

_STEP_PAGES = 256  # of 4 KiB
_STEP_ROWS = 64
_RESERVE_BYTES = 3 * 2**20  # for a log of one step, its copy in the database, and the next step
# These write nothing to a database that exists, so it opens on a full disk.
_SETUP = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = {_STEP_PAGES};
    PRAGMA secure_delete = FAST;
    CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, revision INTEGER, value BLOB);
"""
# FULL would move as many pages through the log as a deletion frees.
_VACUUM_IN_STEPS = "PRAGMA auto_vacuum = INCREMENTAL"
_INCREMENTAL = 2
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"
_INSERT = "INSERT INTO entries VALUES (:key, 1, :value) ON CONFLICT DO"
_CHANGE = "SET revision = revision + 1, value = :value"
_UNDER = "key > :prefix || '.' AND key < :prefix || '/'"  # the slash sorts right after the dot
# A user's disk quota shows as the last.
_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)


class FolderStorage:
    """Creates nothing until the first write, so a server that runs no batches needs no folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "batches.sqlite"
        self._reserve = folder / "batches.reserve"
        self._database: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "storage")

    async def get(self, key: str) -> Entry | None:
        statement = "SELECT value, revision FROM entries WHERE key = :key"
        rows = await self._run(partial(self._execute, statement, key=key))
        return Entry(*rows[0]) if rows else None

    async def put(
        self, key: str, value: bytes, *, revision: int | None = None, is_bulk: bool = False
    ) -> None:
        if revision is None:
            statement = f"{_INSERT} UPDATE {_CHANGE}"
        elif revision == ABSENT:
            statement = f"{_INSERT} NOTHING"
        else:
            statement = f"UPDATE entries {_CHANGE} WHERE key = :key AND revision = :revision"
        write = partial(
            self._execute, f"{statement} RETURNING 1", key=key, value=value, revision=revision
        )
        allow = self._sparing_reserve if is_bulk else self._using_reserve
        if not await self._run(partial(allow, write)):
            raise ConflictError(key)

    async def keys(self, prefix: str) -> list[str]:
        statement = f"SELECT key FROM entries WHERE {_UNDER} ORDER BY key"
        return [key for (key,) in await self._run(partial(self._execute, statement, prefix=prefix))]

    async def delete(self, key: str) -> None:
        await self._delete("key = :key", key=key)

    async def delete_under(self, prefix: str) -> None:
        await self._delete(_UNDER, prefix=prefix)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown()

    async def _delete(self, condition: str, **values: object) -> None:
        # The newest first: they are at the end of the file, which can shrink without moving pages.
        statement = (
            f"DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries WHERE {condition} "
            f"ORDER BY rowid DESC LIMIT {_STEP_ROWS}) RETURNING 1"
        )
        step = partial(self._execute, statement, **values)
        while await self._run(partial(self._using_reserve, step)):
            with suppress(StorageFullError):  # the pages are free for new values all the same
                while await self._run(partial(self._using_reserve, self._shrink)):
                    pass

    async def _run(self, work: Callable[[], Value]) -> Value:
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except (sqlite3.Error, OSError) as error:
            if _is_full(error):
                raise StorageFullError("the disk of its --data-dir") from None
            raise storage_unavailable(f"the server cannot use its --data-dir ({error})") from None

    # The rest runs on the storage's thread.

    def _sparing_reserve(self, write: Callable[[], Value]) -> Value:
        self._connect()
        if not self._reserve.exists() or self._reserve.stat().st_size < _RESERVE_BYTES:
            try:
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # which no disk compresses
            except OSError:
                self._reserve.unlink(missing_ok=True)
                raise
        return write()

    def _using_reserve(self, write: Callable[[], Value]) -> Value:
        try:
            return write()
        except sqlite3.Error as error:
            if not _is_full(error):
                raise
        self._reserve.unlink(missing_ok=True)
        self._execute(_EMPTY_LOG)
        return write()

    def _shrink(self) -> bool:
        """Gives some free pages back to the disk, and returns whether there were any."""
        database = self._connect()
        if self._execute("PRAGMA auto_vacuum") != [(_INCREMENTAL,)]:
            return False
        before = self._execute("PRAGMA freelist_count")
        database.executescript(f"PRAGMA incremental_vacuum({_STEP_PAGES})")
        self._execute(_EMPTY_LOG)
        return self._execute("PRAGMA freelist_count") != before

    def _execute(self, statement: str, **values: object) -> list[Any]:
        if not (self._database or statement.startswith("INSERT") or self._path.exists()):
            return []
        return self._connect().execute(statement, values).fetchall()

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)  # it holds users' prompts
            try:
                self._database = _open(self._path, "NORMAL")
            except sqlite3.Error as error:
                if not _is_full(error):
                    raise
                self._database = _open(self._path, "EXCLUSIVE")  # needs no file for the log's index
        return self._database

    def _close(self) -> None:
        if self._database is not None:
            self._database.close()


def _open(path: Path, locking_mode: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)
    try:
        database.execute(f"PRAGMA locking_mode = {locking_mode}")
        if database.execute("PRAGMA auto_vacuum").fetchall() != [(_INCREMENTAL,)]:
            with suppress(sqlite3.OperationalError):  # on a full disk, left for the next start
                database.execute(_VACUUM_IN_STEPS)
        database.executescript(_SETUP)
    except sqlite3.Error:
        database.close()
        raise
    return database


def _is_full(error: sqlite3.Error | OSError) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "sqlite_errorcode", None) in _FULL_CODES
