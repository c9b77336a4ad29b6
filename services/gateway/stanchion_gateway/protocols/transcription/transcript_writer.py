"""A transcript as a reply in each format, or as server-sent events."""

import math
import secrets
import time
from collections.abc import Sequence
from typing import assert_never

from stanchion_gateway.pipeline.languages import language_name
from stanchion_gateway.pipeline.transcript import Segment, TextDelta, Token, Transcript
from stanchion_gateway.protocols.adapter import Json, encode
from stanchion_gateway.protocols.errors import error_body
from stanchion_gateway.protocols.transcription.form import TranscriptionForm
from stanchion_gateway.protocols.transcription.subtitles import srt, vtt
from stanchion_shared.errors import Problem

_NOUNS = {"transcribe": "transcription", "translate": "translation"}


class TranscriptWriter:
    def __init__(self, form: TranscriptionForm, transcript: Transcript) -> None:
        self._form = form
        self._transcript = transcript
        self._created = int(time.time())
        self.id = f"{_NOUNS[form.work]}-{secrets.token_hex(16)}"

    def reply(self) -> tuple[bytes, str]:
        """The body, and its media type."""
        transcript = self._transcript
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration_s)}
        match self._form.response_format:
            case "json":
                body = {"text": transcript.text, **self._logprobs(transcript.tokens)}
            case "verbose_json":
                body = self._verbose()
            case "text":
                return f"{transcript.text}\n".encode(), "text/plain"
            case "srt":
                return srt(transcript.segments).encode(), "text/plain"
            case "vtt":
                return vtt(transcript.segments).encode(), "text/vtt"
            case _:
                assert_never(self._form.response_format)
        return encode({**body, "usage": usage, **self._warning()}), "application/json"

    def events(self, delta: TextDelta) -> bytes:
        if not delta.text and not (self._form.include and delta.tokens):
            return b""
        event = {"type": "transcript.text.delta", "delta": delta.text}
        return _data(event | self._logprobs(delta.tokens) | self._as_chunk(delta.text, None))

    def last_events(self) -> bytes:
        transcript, used = self._transcript, self._transcript.usage
        num_in, num_out = used.num_prompt_tokens, used.num_completion_tokens
        usage = {"input_tokens": num_in, "output_tokens": num_out, "total_tokens": num_in + num_out}
        if self._form.stream_include_usage:
            usage |= {"prompt_tokens": num_in, "completion_tokens": num_out}
        event = {
            "type": "transcript.text.done",
            "text": transcript.text,
            "usage": {"type": "tokens", **usage},
            **self._logprobs(transcript.tokens),
            **self._warning(),
            **self._as_chunk("", "length" if transcript.is_cut else "stop"),
        }
        return _data(event) + b"data: [DONE]\n\n"

    def error_events(self, problem: Problem) -> bytes:
        return _data(error_body(problem))

    def _as_chunk(self, text: str, finish_reason: str | None) -> Json:
        """What vLLM's clients read in an event. OpenAI's pass over it."""
        return {
            "id": self.id,
            "object": f"{_NOUNS[self._form.work]}.chunk",
            "created": self._created,
            "model": self._transcript.plan.model.name,
            "choices": [{"delta": {"content": text}, "finish_reason": finish_reason}],
        }

    def _verbose(self) -> Json:
        transcript, work = self._transcript, self._form.work
        return {
            "task": work,
            "language": language_name("en" if work == "translate" else transcript.language),
            "duration": round(transcript.duration_s, 3),
            "text": transcript.text,
            "segments": [self._segment(*numbered) for numbered in enumerate(transcript.segments)],
        }

    def _segment(self, number: int, segment: Segment) -> Json:
        return {
            "id": number,
            "seek": round(segment.window_start_s * 100),
            "start": segment.start_s,
            "end": segment.end_s,
            "text": segment.text,
            "tokens": segment.token_ids,
            "temperature": self._transcript.plan.sampling.temperature,
            "avg_logprob": segment.mean_logprob,
            "compression_ratio": segment.compression_ratio,
            "no_speech_prob": segment.no_speech_probability,
        }

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        if not self._form.include:
            return {}
        codec = self._transcript.plan.model.codec
        entries = [
            {"token": codec.token_text(i), "logprob": logprob, "bytes": [*codec.literal_bytes[i]]}
            for i, logprob in tokens
        ]
        return {"logprobs": entries}

    def _warning(self) -> Json:
        return {"warning": warning} if (warning := self._transcript.warning) else {}


def _data(event: Json) -> bytes:
    return b"data: %b\n\n" % encode(event)
