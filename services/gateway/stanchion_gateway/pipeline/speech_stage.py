"""Runs a speech task a window at a time, by Whisper's sequential procedure."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from itertools import count, repeat
from typing import BinaryIO

import msgspec

from stanchion_gateway.audio.decoder_link import SAMPLE_BYTES
from stanchion_gateway.audio.recording import Decoders, Recording, hop_of
from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.service import GatewayService, Generation
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.observation import current_observation, serving
from stanchion_gateway.pipeline.speech_plan import SpeechPlan, SpeechTask, plan_speech
from stanchion_gateway.pipeline.stages import Pipeline, offload
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.pipeline.transcript import TextDelta, Token, Transcript, Window
from stanchion_shared.wire.hashing import media_digest
from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_shared.wire.speech import Audio, AudioWindow, SpeechTraits

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class SpeechStage:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._decoders = Decoders(pipeline.settings)

    async def plan(self, task: SpeechTask, caller: Caller) -> SpeechPlan:
        model = await self._pipeline.model(task.model, caller)
        return await offload(lambda: plan_speech(model, task, caller), bool(task.prompt))

    @asynccontextmanager
    async def start(
        self, transcript: Transcript, file: BinaryIO, request_id: str
    ) -> AsyncIterator[AsyncIterator[TextDelta]]:
        """Gives the deltas that fill the transcript. Some are empty, as signs of life.

        The key's limits admit the request once, and it pays for all its windows at its end.
        """
        plan, fleet, meter = transcript.plan, self._pipeline.fleet, self._pipeline.meter
        bill = await meter.admit(plan.caller, plan.model.name, len(plan.previous_ids) + 1)
        current_observation().transcript = transcript
        try:
            with serving(plan, request_id), fleet.holding(plan.model.card.model):
                async with (
                    self._decoders.open(file, plan.traits) as recording,
                    aclosing(_Hearing(fleet, transcript, request_id).of(recording)) as deltas,
                ):
                    transcript.warnings += recording.survey.warnings
                    yield deltas
        finally:
            bill.usage, bill.audio_seconds = transcript.usage, math.ceil(transcript.duration_s)
            await meter.settle(bill)


async def _audio_of(window: Window, recording: Recording, traits: SpeechTraits) -> AudioWindow:
    """With what a worker needs to cut the window's features from those of the whole file."""
    peak, hop = recording.survey.peak, hop_of(traits)
    if peak is None:
        samples = await recording.read(0, traits.window_samples)
        if not window.start:
            return AudioWindow(samples)
        # The rest of a short file, which includes the silence that pads it.
        samples = samples.ljust(traits.window_samples * SAMPLE_BYTES, b"\0")
        seam = window.start * SAMPLE_BYTES
        return AudioWindow(samples[seam:], is_excerpt=True, before=samples[:seam])
    margin = math.ceil(traits.fft_size / 2 / hop) * hop
    first = max(window.start - margin, 0)
    samples = await recording.read(first, window.start + window.length + margin)
    start, stop = ((window.start + x - first) * SAMPLE_BYTES for x in (0, window.length))
    return AudioWindow(
        samples[start:stop],
        is_excerpt=True,
        before=samples[:start],
        after=samples[stop:],
        peak=peak,
    )


class _Hearing:
    def __init__(self, fleet: GatewayService, transcript: Transcript, request_id: str) -> None:
        self._fleet = fleet
        self._transcript = transcript
        self._plan = transcript.plan
        self._request_id = request_id
        self._latest: Generation | None = None
        self._media: dict[str, bytes] = {}

    async def of(self, recording: Recording) -> AsyncGenerator[TextDelta]:
        plan, traits, transcript = self._plan, self._plan.traits, self._transcript
        total, start = recording.survey.num_samples, 0
        has_timestamps = plan.task.wants_times or recording.survey.peak is not None
        for number in count():
            if start and total - start < hop_of(traits):
                break
            window = Window(start, min(total - start, traits.window_samples))
            transcript.duration_s = (start + window.length) / traits.sample_rate
            digest = self._offer(await _audio_of(window, recording, traits))
            if number == 0 and len(plan.languages) > 1:
                await self._detect_language(digest)
            audio = Audio(digest, has_timestamps=has_timestamps)
            specs = [plan.transcript(audio, transcript.language, number), *plan.no_speech(digest)]
            with closing(generation := await self._generate(specs)):
                while not generation.is_finished:
                    for update in await generation.read():
                        self._take(update, window, specs[0])
                    yield transcript.read(window) if plan.task.is_streamed else TextDelta()
            delta, num_heard = transcript.close(window)
            if transcript.is_cut and not has_timestamps:  # only they let a window be resumed
                transcript.begin_again()
                start, has_timestamps = 0, True
            else:
                start += window.length if num_heard is None else num_heard
            yield delta
        transcript.duration_s = total / traits.sample_rate
        yield transcript.finish()

    def _offer(self, window: AudioWindow) -> str:
        data = msgspec.msgpack.encode(window)
        digest = media_digest(self._plan.cache_salt, data)
        self._media = {digest: data}
        return digest

    async def _detect_language(self, digest: str) -> None:
        codes = {token_id: code for code, token_id in self._plan.traits.language_ids.items()}
        with closing(generation := await self._generate([self._plan.detection(digest)])):
            while not generation.is_finished:
                for update in await generation.read():
                    for token_id in update.token_ids:
                        self._transcript.language = codes[token_id]

    async def _generate(self, specs: Sequence[SequenceSpec]) -> Generation:
        card, caller = self._plan.model.card, self._plan.caller
        self._latest = await self._fleet.generate(
            card,
            specs,
            self._request_id,
            caller.tenant,
            caller.is_background,
            media=self._media,
            follows=self._latest,
        )
        return self._latest

    def _take(self, update: Update, window: Window, spec: SequenceSpec) -> None:
        if update.index:
            if update.prompt_logprobs:
                window.no_speech_probability = math.exp(update.prompt_logprobs[-1].logprob)
            return
        used, is_first = self._transcript.usage, not window.tokens and bool(update.token_ids)
        self._transcript.usage = Usage(
            used.num_prompt_tokens + len(spec.prompt_ids) * is_first,
            used.num_cached_tokens + update.num_cached_tokens * is_first,
            used.num_completion_tokens + len(update.token_ids),
            num_reasoning_tokens=0,
        )
        logprobs = [max(each.logprob, _MIN_LOGPROB) for each in update.logprobs]
        window.tokens += map(Token, update.token_ids, logprobs or repeat(0.0))
        window.is_cut = update.finish_reason == "length"
