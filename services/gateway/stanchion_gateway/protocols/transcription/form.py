"""The fields that come with an audio file, and the task that they make."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from stanchion_gateway.field_errors import bad_field, unsupported_field
from stanchion_gateway.pipeline.speech_plan import SpeechTask, Work
from stanchion_gateway.protocols.openai.options import SamplingFields
from stanchion_gateway.protocols.shapes import PositiveCount, Unsupported, validate

_OFF = ("0", "false", "False")  # a form's values are all text
_NO_SPEAKERS = "Whisper does not tell speakers apart"
_NO_WORD_TIMES = "only segments have times"
_NO_BEAMS = "one sequence is decoded, greedily unless temperature is set"
_NO_VAD = "all of the audio is heard, in windows that end at the model's timestamps"
_LISTS = ("include", "languages", "timestamp_granularities")


class TranscriptionForm(SamplingFields):
    work: ClassVar[Work] = "transcribe"
    unsupported = {  # noqa: RUF012
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), _NO_SPEAKERS),
        **dict.fromkeys(("hotwords", "keywords"), "put those words in prompt"),
        **dict.fromkeys(("beam_size", "best_of", "n"), Unsupported(_NO_BEAMS, ("1",))),
        "chunking_strategy": Unsupported(_NO_VAD, ("auto",)),
        "diarize": Unsupported(_NO_SPEAKERS, _OFF),
        "stream_continuous_usage_stats": Unsupported("the last event has the usage", _OFF),
        "to_language": "Whisper translates only into English, at /v1/audio/translations",
        "use_beam_search": Unsupported(_NO_BEAMS, _OFF),
        "vad_filter": Unsupported(_NO_VAD, _OFF),
        "word_timestamps": Unsupported(_NO_WORD_TIMES, _OFF),
    }
    synonyms = {"initial_prompt": "prompt", "max_tokens": "max_completion_tokens"}  # noqa: RUF012

    model: str | None = Field(None, description="May be left out if one model is served.")
    language: str = Field("auto", description="Of the audio: a code, a locale or a name.")
    languages: list[str] = Field([], description="Those among which it is detected.")
    prompt: str = Field("", description="Text that came before, or names to spell so.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([])
    include: list[Literal["logprobs"]] = Field([])
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    max_completion_tokens: PositiveCount | None = Field(None, description="In each window.")
    cache_salt: str = ""
    stream: bool = False
    stream_include_usage: bool = False

    @classmethod
    def read(cls, fields: Mapping[str, str | list[str]]) -> "TranscriptionForm":
        # A browser sends the fields that were left empty. `a[]` and `a[b]` are parts of `a`.
        given = {name.partition("[")[0]: value for name, value in fields.items() if any(value)}
        for name in _LISTS:
            if isinstance(value := given.get(name), str):
                given[name] = value.split(",")
        if "word" in given.get("timestamp_granularities", ()):
            raise unsupported_field("timestamp_granularities", f"for word, {_NO_WORD_TIMES}")
        if given.get("response_format") == "diarized_json":
            raise unsupported_field("response_format", f"for diarized_json, {_NO_SPEAKERS}")
        return validate(cls, given)

    def task(self) -> SpeechTask:
        format_ = self.response_format
        if self.stream and format_ not in ("json", "text"):
            raise bad_field("stream", f"needs the response_format json or text, got {format_}")
        if self.include and format_ != "json":
            raise bad_field("include", f"needs the response_format json, got {format_}")
        sampling = {name: getattr(self, name) for name in SamplingFields.model_fields}
        return SpeechTask(
            model=self.model,
            work=self.work,
            languages=self.languages if self.language == "auto" else [self.language],
            prompt=self.prompt,
            sampling={"temperature": 0.0} | {k: v for k, v in sampling.items() if v is not None},
            seed=self.seed,
            max_tokens=self.max_completion_tokens,
            cache_salt=self.cache_salt,
            wants_times=format_ in ("srt", "vtt", "verbose_json"),
            wants_logprobs=bool(self.include) or format_ == "verbose_json",
            wants_no_speech=format_ == "verbose_json",
            is_streamed=self.stream,
        )


class TranslationForm(TranscriptionForm):
    work = "translate"
    unsupported = TranscriptionForm.unsupported | {
        "to_language": Unsupported("Whisper translates only into English", ("en",))
    }


FORMS = {"/v1/audio/transcriptions": TranscriptionForm, "/v1/audio/translations": TranslationForm}
