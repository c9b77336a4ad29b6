"""Gets the file and the layout of each of a task's images. Only a worker ever decodes one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import assert_never

from msgspec import structs

from stanchion_gateway.dispatch.image_layouts import ImageLayouts
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.data_url import is_data_url, read_data_url
from stanchion_gateway.pipeline.image_choice import Task, attach_images, shown_images
from stanchion_gateway.pipeline.image_fetch import allowed_url, fetch_image, image_too_large
from stanchion_gateway.pipeline.metering import Meter
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.prompt import encode_prompt
from stanchion_gateway.pipeline.prompt_limits import PromptLimits
from stanchion_gateway.pipeline.tasks import (
    Caller,
    FileId,
    GenerationTask,
    Image,
    LoadedImage,
    PromptTask,
)
from stanchion_shared.errors import RequestError
from stanchion_shared.wire.hashing import media_digest
from stanchion_shared.wire.images import ImageLayout

# Given a tenant, a file's id and a number of bytes. None if the file has more.
ReadFile = Callable[[str, str, int], Awaitable[bytes | None]]

_AT_ONCE = 4  # of one request's images
_MAX_UNFITTING_TOKENS = 2**18  # of images in a prompt that is only counted, or will be cut


@dataclass
class _Tally:
    """What a request's images have added up to so far."""

    limits: PromptLimits
    must_fit: bool
    num_tokens: int = 1
    num_bytes: int = 0

    def refuse_overlong(self) -> None:
        if self.must_fit or self.num_tokens > _MAX_UNFITTING_TOKENS:
            self.limits.refuse_at_least(self.num_tokens)


class ImageLoader:
    def __init__(self, layouts: ImageLayouts, meter: Meter, read_file: ReadFile | None) -> None:
        self._layouts = layouts
        self._meter = meter
        self._read_file = read_file

    async def load(self, model: Model, task: Task, caller: Caller, *, must_fit: bool) -> Task:
        """Whatever can be refused without the images is refused first.

        One in an agent's history is left out if it is unusable, or it would fail every later turn.
        """
        model.require_generator()
        shown, loaded, faults = shown_images(model, task), {}, {}
        for image in (task.images[index] for index in shown):
            if image.is_needed and isinstance(image.source, str) and not is_data_url(image.source):
                allowed_url(image.source, image.param, model.settings)
        tally = _Tally(PromptLimits(model, task.names.prompt), must_fit)
        if shown and must_fit:
            tally.num_tokens = await asyncio.to_thread(_fewest_tokens, model, task, shown)
            tally.refuse_overlong()
        if shown:
            await self._meter.foresee(caller, model.name, tally.num_tokens)
        given_salt = task.cache_salt if isinstance(task, GenerationTask) else ""
        salt = model.cache_salt(caller.tenant, given_salt)

        async def load_some(indices: Iterator[int]) -> None:
            for index in indices:
                tally.refuse_overlong()
                image = task.images[index]
                try:
                    loaded[index] = await self._load(model, image, caller, salt, tally)
                except RequestError as error:
                    if image.is_needed or error.problem.status != 400:
                        raise
                    faults[index] = f"an image, since {error.problem.message.rstrip('.')}."

        try:
            async with asyncio.TaskGroup() as group:
                waiting = iter(shown)
                for _ in shown[:_AT_ONCE]:
                    group.create_task(load_some(waiting))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        task = replace(task, ignored=[*task.ignored, *(faults[index] for index in sorted(faults))])
        return await asyncio.to_thread(attach_images, model, task, loaded)

    async def _load(
        self, model: Model, image: Image, caller: Caller, salt: str, tally: _Tally
    ) -> LoadedImage:
        settings, data = model.settings, await self._read(model, image, caller)
        if data is None or len(data) > settings.max_image_bytes:
            raise image_too_large(image.param, settings.max_image_bytes)
        if tally.num_bytes + len(data) > settings.max_body_bytes:  # or URLs would get around that
            complaint = (
                f"takes the request's images beyond --max-body-bytes, {settings.max_body_bytes}; "
                "send fewer or smaller ones"
            )
            raise bad_field(image.param, complaint, code="limit_exceeded")
        tally.num_bytes += len(data)
        digest = await asyncio.to_thread(media_digest, salt, data)
        try:
            layout = await self._layouts.get(model.card, digest, data, caller.is_background)
        except RequestError as error:
            if (problem := error.problem).status != 400:
                raise
            message = f"{image.param}: {problem.message}"
            raise RequestError(
                structs.replace(problem, message=message, param=image.param)
            ) from None
        tally.num_tokens += layout.num_rows - 1
        return LoadedImage(digest, data, layout)

    async def _read(self, model: Model, image: Image, caller: Caller) -> bytes | None:
        match source := image.source:
            case bytes():
                return source
            case str() if is_data_url(source):
                return await asyncio.to_thread(read_data_url, source, image.param)
            case str():
                return await fetch_image(source, image.param, model.settings)
            case FileId() if self._read_file:
                try:
                    most = model.settings.max_image_bytes
                    return await self._read_file(caller.tenant, source.id, most)
                except RequestError as error:
                    if error.problem.status != 404:
                        raise
            case FileId():
                pass
            case _:
                assert_never(source)
        complaint = f"names the file {source.id[:64]!r}, which is not here; upload it to /v1/files"
        raise bad_field(image.param, complaint, code="file_not_found")


def _fewest_tokens(model: Model, task: PromptTask, shown: list[int]) -> int:
    """Of the prompt, as if each image took one."""
    assert model.card.images is not None
    one_token = ImageLayout(model.codec.token_text(model.card.images.token_id), 1)
    stand_ins = dict.fromkeys(shown, LoadedImage("", b"", one_token))
    return len(encode_prompt(model, attach_images(model, task, stand_ins)))
