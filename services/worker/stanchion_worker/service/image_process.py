"""Has child processes decode and resize images, and keeps what they made for a while."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from stanchion_shared.byte_cache import ByteCache
from stanchion_shared.errors import RequestError, bad_request, unavailable
from stanchion_shared.process.children import Linked, signal_child, start_linked_child
from stanchion_shared.process.framing import frame, receive_frame
from stanchion_shared.wire.images import ImageLayout
from stanchion_worker.images.image_jobs import Prepared, Ready, Rejected, Reply, Setup
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_MODULE = "stanchion_worker.images.image_child"
_START_LIMIT_S = 120.0
_IMAGE_LIMIT_S = 60.0
_MAX_CHILDREN, _THREADS_PER_CHILD = 4, 4
_TENSOR_BYTES, _LAYOUT_BYTES = 256 * 2**20, 16 * 2**20
_ENTRY_BYTES = 300  # beside a layout's text

_decode = msgspec.msgpack.Decoder(Reply).decode


class ImageProcess:
    """A child starts when an image finds none idle, and one that fails is never used again."""

    def __init__(self, settings: WorkerSettings, folder: Path) -> None:
        self._setup = Setup(settings.for_child(), str(folder))
        num_children = settings.binding(0).num_threads // _THREADS_PER_CHILD
        self._seats = asyncio.Semaphore(min(max(num_children, 1), _MAX_CHILDREN))
        self._idle: list[Linked] = []
        self._jobs: dict[str, asyncio.Task[Prepared]] = {}  # by digest, like the next two
        self._layouts: ByteCache[ImageLayout] = ByteCache(_LAYOUT_BYTES)
        self._tensors: ByteCache[bytes] = ByteCache(_TENSOR_BYTES)

    async def describe(self, digest: str, data: bytes) -> ImageLayout:
        return self._layouts.get(digest) or (await self._job(digest, data)).layout

    async def prepare(self, digest: str, fetch: Callable[[], Awaitable[bytes]]) -> bytes:
        """Each caller has its own `fetch`, so that one whose request has gone fails no other."""
        if tensors := self._tensors.get(digest):
            return tensors
        data = b"" if digest in self._jobs else await fetch()
        return self._tensors.get(digest) or (await self._job(digest, data)).tensors

    async def close(self) -> None:
        jobs = list(self._jobs.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        while self._idle:
            await _end(self._idle.pop())

    def _job(self, digest: str, data: bytes) -> Awaitable[Prepared]:
        def forget(job: asyncio.Task[Prepared]) -> None:
            del self._jobs[digest]
            if not job.cancelled():
                job.exception()  # all who waited may have left

        if digest not in self._jobs:
            self._jobs[digest] = asyncio.create_task(self._process(digest, data))
            self._jobs[digest].add_done_callback(forget)
        return asyncio.shield(self._jobs[digest])

    async def _process(self, digest: str, data: bytes) -> Prepared:
        async with self._seats:
            # One that has been idle may have died of something else, so the image gets a new one.
            reply = await self._run(self._idle.pop(), data) if self._idle else None
            reply = reply or await self._run(await self._start(), data)
        if isinstance(reply, Rejected):
            raise RequestError(reply.problem)
        if not isinstance(reply, Prepared):
            log.warning("An image process died of an image of %d bytes", len(data))
            raise bad_request("The image crashed its decoder; save it anew, as a smaller JPEG")
        self._layouts.put(digest, reply.layout, len(reply.layout.text) + _ENTRY_BYTES)
        self._tensors.put(digest, reply.tensors, len(reply.tensors))
        return reply

    async def _run(self, child: Linked, data: bytes) -> Reply | None:
        try:
            reply = await _ask(child, data, _IMAGE_LIMIT_S)
        except TimeoutError:
            raise bad_request(
                f"The image was not decoded within {_IMAGE_LIMIT_S:g} s; send a smaller one"
            ) from None
        if reply:
            self._idle.append(child)
        return reply

    async def _start(self) -> Linked:
        try:
            child = await start_linked_child(_MODULE)
            if isinstance(await _ask(child, self._setup, _START_LIMIT_S), Ready):
                return child
        except OSError as error:  # which a timeout is too
            log.error("Cannot start an image process: %r", error)
        raise unavailable(
            "The worker cannot start its image process; see its log", code="image_process_failed"
        )


async def _ask(child: Linked, message: object, limit_s: float) -> Reply | None:
    """None if the child has died. Unless it answers, it is ended."""
    _, reader, writer = child
    body = None
    try:
        async with asyncio.timeout(limit_s):
            writer.write(frame(message))
            body = await receive_frame(reader)
    finally:
        if body is None:
            await _end(child)
    return _decode(body) if body else None


async def _end(child: Linked) -> None:
    process, _, writer = child
    signal_child(process, signal.SIGKILL)
    writer.transport.abort()
    await process.wait()
