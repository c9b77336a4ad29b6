"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import BinaryIO

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from stanchion_gateway.http.delivery import (
    MAX_SILENCE_S,
    UntilDisconnect,
    begin_stream,
    failure_in_stream,
    reply_headers,
)
from stanchion_gateway.http.openapi import takes_audio
from stanchion_gateway.http.task_routes import caller_of
from stanchion_gateway.http.upload import Upload
from stanchion_gateway.pipeline.speech_stage import SpeechStage
from stanchion_gateway.pipeline.stages import Pipeline, offload
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.pipeline.transcript import TextDelta, Transcript
from stanchion_gateway.protocols.adapter import Writer
from stanchion_gateway.protocols.transcription.form import FORMS, TranscriptionForm
from stanchion_gateway.protocols.transcription.transcript_writer import TranscriptWriter
from stanchion_shared.errors import Problem, RequestError

_INLINE_TOKENS = 2**10
_DESCRIPTIONS = {
    "transcribe": "Speech as text in its own language, by a Whisper model.",
    "translate": "Speech as English text, by a multilingual Whisper model.",
}


def audio_routes(pipeline: Pipeline) -> APIRouter:
    router, stage = APIRouter(tags=["Audio"]), SpeechStage(pipeline)

    def add(path: str, shape: type[TranscriptionForm]) -> None:
        description, form = _DESCRIPTIONS[shape.work], takes_audio(shape)

        @router.post(path, name=shape.work, description=description, openapi_extra=form)
        async def serve(http: Request) -> Response:
            upload = Upload(http, pipeline.settings.max_audio_bytes, "--max-audio-bytes")
            with ExitStack() as unless_handed_on:
                file = await _spool(upload, unless_handed_on)
                response = _Transcription(stage, shape.read(upload.fields), file, caller_of(http))
                unless_handed_on.pop_all()
            return response

    for path, shape in FORMS.items():
        add(path, shape)
    return router


async def _spool(upload: Upload, stack: ExitStack) -> BinaryIO:
    """The file has no name, so nothing is left of it however the gateway ends."""
    try:
        file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        async for content in upload.content():
            await asyncio.to_thread(_write, file, content)
    except OSError as error:
        message = f"The server has no room for the upload in its TMPDIR: {error.strerror}."
        raise RequestError(Problem(507, "storage_full", message)) from None
    return file


def _write(file: BinaryIO, content: bytes) -> None:
    while content:
        content = content[file.write(content) :]


class _Transcription(UntilDisconnect):
    def __init__(
        self, stage: SpeechStage, form: TranscriptionForm, file: BinaryIO, caller: Caller
    ) -> None:
        super().__init__()
        self._stage = stage
        self._form = form
        self._task = form.task()
        self._file = file
        self._caller = caller

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            transcript = Transcript(await self._stage.plan(self._task, self._caller))
            writer = TranscriptWriter(self._form, transcript)
            async with self._stage.start(transcript, self._file, writer.id) as deltas:
                if self._task.is_streamed:
                    headers = reply_headers(writer.id, transcript.warning)
                    return await _stream(deltas, writer, send, headers)
                async for _ in deltas:
                    pass
        body, media_type = await offload(writer.reply, len(transcript.tokens) > _INLINE_TOKENS)
        response = Response(body, 200, reply_headers(writer.id, transcript.warning), media_type)
        return await response(scope, receive, send)


async def _stream(
    deltas: AsyncIterator[TextDelta], writer: TranscriptWriter, send: Send, headers: dict[str, str]
) -> None:
    delta: TextDelta | None = await anext(deltas)  # an early failure still gets its own status
    await begin_stream(send, headers)
    sent_at = time.monotonic()
    try:
        while delta is not None:
            if (events := writer.events(delta)) or time.monotonic() - sent_at > MAX_SILENCE_S:
                body, sent_at = events or Writer.keep_alive, time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": True})
            delta = await anext(deltas, None)
        events = writer.last_events()
    except Exception as error:
        events = writer.error_events(failure_in_stream(error))
    await send({"type": "http.response.body", "body": events})
