"""Storage in one JetStream stream, which keeps the last message of each subject.

NATS's key-value store is the same thing underneath, but it leaves a marker for every deleted key
and cannot delete by prefix.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import nats.errors
from nats.js import JetStreamContext, api, errors

from stanchion_gateway.storage.base import ConflictError, Entry, storage_unavailable
from stanchion_shared.bus.nats import NatsBus

_STREAM = "STANCHION_BATCHES"
_ROOT = "stanchion-batches."
_WRONG_LAST_SEQUENCE = (10071, 10164)  # JetStream's codes, on one server and in a cluster
_TIMEOUT_S = 10


class JetStreamStorage:
    def __init__(self, bus: NatsBus) -> None:
        self._bus = bus

    async def get(self, key: str) -> Entry | None:
        with self._jetstream() as jetstream, suppress(errors.NotFoundError):
            message = await jetstream.get_last_msg(_STREAM, _ROOT + key)
            return Entry(message.data or b"", message.seq or 0)
        return None

    async def put(self, key: str, value: bytes, *, revision: int | None = None) -> None:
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

    async def keys(self, prefix: str) -> list[str]:
        with self._jetstream() as jetstream, suppress(errors.NotFoundError):
            info = await jetstream.stream_info(_STREAM, f"{_ROOT}{prefix}.>")
            return sorted(subject.removeprefix(_ROOT) for subject in info.state.subjects or ())
        return []

    async def delete(self, key: str) -> None:
        with self._jetstream() as jetstream, suppress(errors.NotFoundError):
            await jetstream.purge_stream(_STREAM, subject=_ROOT + key)

    async def delete_under(self, prefix: str) -> None:
        await self.delete(f"{prefix}.>")

    async def close(self) -> None:
        """The connection is the bus's."""

    @contextmanager
    def _jetstream(self) -> Iterator[JetStreamContext]:
        if not self._bus.is_connected:
            raise storage_unavailable("NATS is not connected")
        try:
            yield self._bus.client.jetstream(timeout=_TIMEOUT_S)
        except errors.APIError as error:
            if error.err_code in _WRONG_LAST_SEQUENCE:
                raise ConflictError from None
            if error.description:
                raise storage_unavailable(f"JetStream reports: {error.description}") from None
            cause = "NATS runs without JetStream; start it with --jetstream and --store_dir"
            raise storage_unavailable(cause) from None
        except (nats.errors.Error, OSError) as error:
            raise storage_unavailable(f"JetStream did not answer ({error})") from None
