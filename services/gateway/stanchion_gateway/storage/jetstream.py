"""Storage in one JetStream stream, which keeps the last message of each subject.

NATS's key-value store is the same thing underneath, but it leaves a marker for every deleted key
and cannot delete by prefix.

At its limit JetStream refuses every write, though it still reads and deletes. Clients are not told
the limit, so the reserve is a message, which is deleted when its space is needed.
"""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import nats.errors
from nats.js import JetStreamContext, api, errors

from stanchion_gateway.storage.base import (
    ConflictError,
    Entry,
    StorageFullError,
    storage_unavailable,
)
from stanchion_shared.bus.nats import NatsBus

_STREAM = "STANCHION_BATCHES"
_ROOT = "stanchion-batches."
_WRONG_LAST_SEQUENCE = (10071, 10164)  # JetStream's codes, on one server and in a cluster
_LIMIT_REACHED = (10002, 10023, 10047)  # the account's, and the server's
_STORE_FAILED = 10077
_LIMIT_OF_STREAM = re.compile("maximum (bytes|messages) exceeded|no space left")
_TIMEOUT_S = 10
_RESERVE_BYTES = 768 * 1024
_RESERVE_RETRY_S = 60  # in case the limit has been raised
_PAGE_OVERLAP = 1000  # or keys that are deleted between two pages would hide others


class JetStreamStorage:
    def __init__(self, bus: NatsBus) -> None:
        self._bus = bus
        self._last_release = -math.inf, 0  # when, and the stream's size after it

    async def get(self, key: str) -> Entry | None:
        with self._jetstream() as jetstream, suppress(errors.NotFoundError):
            message = await jetstream.get_last_msg(_STREAM, _ROOT + key)
            return Entry(message.data or b"", message.seq or 0)
        return None

    async def put(
        self, key: str, value: bytes, *, revision: int | None = None, is_bulk: bool = False
    ) -> None:
        if is_bulk:
            await self._hold_reserve()
        try:
            await self._publish(key, value, revision)
        except StorageFullError:
            if is_bulk:
                raise
            await self.delete_under("reserve")
            self._last_release = time.monotonic(), await self._num_bytes()
            await self._publish(key, value, revision)

    async def keys(self, prefix: str) -> list[str]:
        subjects: set[str] = set()
        offset = 0
        with self._jetstream(), suppress(errors.NotFoundError):
            while True:
                info = await self._ask("INFO", subjects_filter=f"{_ROOT}{prefix}.>", offset=offset)
                subjects.update(page := info["state"].get("subjects", ()))
                if not page or offset + len(page) >= info.get("total", 0):
                    break
                offset += max(len(page) - _PAGE_OVERLAP, 1)
        return sorted(subject.removeprefix(_ROOT) for subject in subjects)

    async def delete(self, key: str) -> None:
        with self._jetstream() as jetstream, suppress(errors.NotFoundError):
            if self._counts_purges:
                await jetstream.purge_stream(_STREAM, subject=_ROOT + key)
            elif entry := await self.get(key):
                await self._ask("MSG.DELETE", seq=entry.revision, no_erase=True)

    async def delete_under(self, prefix: str) -> None:
        for key in [f"{prefix}.>"] if self._counts_purges else await self.keys(prefix):
            await self.delete(key)

    async def close(self) -> None:
        """The connection is the bus's."""

    @property
    def _counts_purges(self) -> bool:
        """Debian 12's NATS goes on counting purged bytes against its limit."""
        version = self._bus.client.connected_server_version
        return (version.major, version.minor) >= (2, 10)

    async def _hold_reserve(self) -> None:
        if await self.get("reserve.held"):  # asked each time: any gateway may release it
            return
        size = min(_RESERVE_BYTES, self._bus.client.max_payload * 3 // 4)
        # Taking and releasing it in turns would fill the disk with what JetStream has yet to erase.
        released_at, num_bytes = self._last_release
        is_recent = time.monotonic() - released_at < _RESERVE_RETRY_S
        if is_recent and await self._num_bytes() > num_bytes - size // 2:
            raise StorageFullError("JetStream is at its limit")
        await self._publish("reserve.space", os.urandom(size))
        await self._publish("reserve.held", b"{}")

    async def _num_bytes(self) -> int:
        with self._jetstream() as jetstream:
            return (await jetstream.stream_info(_STREAM)).state.bytes

    async def _ask(self, operation: str, **fields: object) -> Any:
        """For the options that nats-py does not offer."""
        subject = f"{api.DEFAULT_PREFIX}.STREAM.{operation}.{_STREAM}"
        try:
            reply = await self._bus.client.request(subject, json.dumps(fields).encode(), _TIMEOUT_S)
        except nats.errors.NoRespondersError:
            raise errors.ServiceUnavailableError from None
        answer = json.loads(reply.data)
        if "error" in answer:
            errors.APIError.from_error(answer["error"])  # which raises it
        return answer

    async def _publish(self, key: str, value: bytes, revision: int | None = None) -> None:
        condition = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(revision)}
        headers = None if revision is None else condition
        with self._jetstream() as jetstream:
            try:
                await jetstream.publish(_ROOT + key, value, headers=headers)
            except errors.NoStreamResponseError:
                await jetstream.add_stream(
                    name=_STREAM,
                    subjects=[_ROOT + ">"],
                    max_msgs_per_subject=1,
                    storage=api.StorageType.FILE,
                )
                await jetstream.publish(_ROOT + key, value, headers=headers)

    @contextmanager
    def _jetstream(self) -> Iterator[JetStreamContext]:
        if not self._bus.is_connected:
            raise storage_unavailable("NATS is not connected")
        try:
            yield self._bus.client.jetstream(timeout=_TIMEOUT_S)
        except errors.APIError as error:
            if error.err_code in _WRONG_LAST_SEQUENCE:
                raise ConflictError from None
            if error.err_code in _LIMIT_REACHED or (
                error.err_code == _STORE_FAILED and _LIMIT_OF_STREAM.search(error.description or "")
            ):
                raise StorageFullError(f"JetStream reports: {error.description}") from None
            if error.description:
                raise storage_unavailable(f"JetStream reports: {error.description}") from None
            cause = (
                "NATS runs without JetStream; start it with --jetstream and --store_dir, or if "
                "its log says that it ran out of disk, free some and restart it"
            )
            raise storage_unavailable(cause) from None
        except (nats.errors.Error, OSError) as error:
            raise storage_unavailable(f"JetStream did not answer ({error})") from None
