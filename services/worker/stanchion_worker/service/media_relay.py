"""Brings an engine the images and audio that it lacks, and tells gateways what an image becomes."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from stanchion_shared.bus import Envelope
from stanchion_shared.errors import RequestError
from stanchion_shared.service.base import Service
from stanchion_shared.wire.messages import (
    AttemptId,
    DescribeImage,
    FetchMedia,
    ImageDescribed,
    Media,
    Refused,
)
from stanchion_worker.engine.commands import Booted, Command, MediaFetched, MediaWanted
from stanchion_worker.service.image_process import ImageProcess
from stanchion_worker.settings import WorkerSettings


class _DroppedError(Exception):
    """The attempt is no longer held."""


class MediaRelay:
    """Lasts as long as one engine."""

    def __init__(
        self,
        service: Service,
        settings: WorkerSettings,
        booted: Booted,
        gateway_of: Callable[[AttemptId], str | None],
        deliver: Callable[[Command], object],
    ) -> None:
        self._service = service
        self._assets_id = booted.card.assets_id
        self._gateway_of = gateway_of
        self._deliver = deliver
        self._images = ImageProcess(settings, Path(booted.folder)) if booted.card.images else None
        self._tasks: set[asyncio.Task[None]] = set()

    def describe(self, question: DescribeImage, envelope: Envelope) -> None:
        if self._images and question.assets_id == self._assets_id:
            self._keep(self._service.spawn(self._describe(self._images, question, envelope)))

    def fetch(self, wanted: MediaWanted) -> None:
        self._keep(self._service.spawn(self._fetch(wanted)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._images:
            await self._images.close()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _describe(
        self, images: ImageProcess, question: DescribeImage, envelope: Envelope
    ) -> None:
        answer = self._service.begin_answer(envelope, "describe image")
        try:
            answer(ImageDescribed(await images.describe(question.digest, question.data)))
        except RequestError as error:
            answer(Refused(error.problem))

    async def _fetch(self, wanted: MediaWanted) -> None:
        def choose() -> str:
            if (gateway := self._gateway_of(wanted.attempt)) is None:
                raise _DroppedError
            return gateway

        async def download() -> bytes:
            return (await self._service.ask(choose, FetchMedia(wanted.digest), Media)).data

        try:
            images = self._images
            data = await (images.prepare(wanted.digest, download) if images else download())
        except RequestError as error:
            self._deliver(MediaFetched(wanted.attempt, wanted.digest, problem=error.problem))
        except _DroppedError:
            if self._gateway_of(wanted.attempt):  # it had joined another's download
                self.fetch(wanted)
        else:
            self._deliver(MediaFetched(wanted.attempt, wanted.digest, data))
