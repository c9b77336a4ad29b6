"""A running batch's results, committed so that each line gets exactly one.

Commits are numbered, and each number can be written once. A writer has read all the commits before
its own, so it never repeats a line. Of two gateways that both think that a batch is theirs, one
finds its number taken and stops. Correctness therefore does not rest on the lease.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator

import msgspec

from stanchion_gateway.batches.results import Result
from stanchion_gateway.storage.base import ABSENT, Storage, read_blob, write_blob

_MAX_PENDING_BYTES = 2**20


class _Part(msgspec.Struct, frozen=True):
    name: str
    num_bytes: int


class _Commit(msgspec.Struct):
    completed: list[int]  # line numbers
    failed: list[int]
    output: _Part
    errors: _Part


class ResultLog:
    def __init__(self, storage: Storage, batch_id: str) -> None:
        self._storage = storage
        self._prefix = f"work.{batch_id}"
        self._parts: list[tuple[_Part, _Part]] = []
        self._pending: list[Result] = []
        self._num_pending_bytes = 0
        self._writing = asyncio.Lock()
        self.settled: set[int] = set()  # the numbers of the lines that have a committed result
        self.num_failed = 0

    @classmethod
    async def open(cls, storage: Storage, batch_id: str) -> "ResultLog":
        """After any method has raised or been cancelled, the log must be opened anew."""
        log = cls(storage, batch_id)
        while entry := await storage.get(log._next_key):
            log._apply(msgspec.json.decode(entry.value, type=_Commit))
        return log

    @property
    def num_completed(self) -> int:
        return len(self.settled) - self.num_failed

    async def add(self, result: Result) -> None:
        self._pending.append(result)
        self._num_pending_bytes += len(result.text)
        if self._num_pending_bytes >= _MAX_PENDING_BYTES:
            await self.commit()

    async def commit(self) -> None:
        async with self._writing:
            results, self._pending, self._num_pending_bytes = self._pending, [], 0
            if not results:
                return
            completed = [result for result in results if not result.has_failed]
            failed = [result for result in results if result.has_failed]
            commit = _Commit(
                [result.number for result in completed],
                [result.number for result in failed],
                await self._write_part(completed),
                await self._write_part(failed),
            )
            await self._storage.put(self._next_key, msgspec.json.encode(commit), revision=ABSENT)
            self._apply(commit)

    async def read(self, *, failed: bool) -> AsyncIterator[bytes]:
        for output, errors in self._parts:
            part = errors if failed else output
            async for chunk in read_blob(self._storage, self._part_key(part.name), part.num_bytes):
                yield chunk

    @property
    def _next_key(self) -> str:
        return f"{self._prefix}.commit.{len(self._parts)}"

    def _part_key(self, name: str) -> str:
        return f"{self._prefix}.part.{name}"

    async def _write_part(self, results: list[Result]) -> _Part:
        async def texts() -> AsyncIterator[bytes]:
            for result in results:
                yield result.text

        name = secrets.token_hex(8)  # its own, so that a rival's part cannot overwrite it
        return _Part(name, await write_blob(self._storage, self._part_key(name), texts()))

    def _apply(self, commit: _Commit) -> None:
        self._parts.append((commit.output, commit.errors))
        self.settled.update(commit.completed, commit.failed)
        self.num_failed += len(commit.failed)
