"""What a Whisper checkpoint says of itself. Reading it takes no torch."""

import pkgutil
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.speech import SpeechTraits
from stanchion_worker.checkpoint import generation_config
from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.weights.json_files import read_as

FRAMES_PER_ROW = 2  # the stride of the encoder's second convolution

_ARCHITECTURE = "WhisperForConditionalGeneration"
_FEATURES_FILE = "preprocessor_config.json"
_ENGLISH_VOCAB_SIZE = 51864  # the multilingual ones are larger

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_Natural = Annotated[int, msgspec.Meta(ge=0)]


class Spectrogram(msgspec.Struct, frozen=True):
    """Of preprocessor_config.json. Every published model has the defaults."""

    sampling_rate: _Positive = 16_000
    n_fft: _Positive = 400
    hop_length: _Positive = 160


class WhisperConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are config.json's, with transformers' defaults, but for the last."""

    architectures: list[str] | None = None
    vocab_size: _Positive = 51865
    num_mel_bins: _Positive = 80
    d_model: _Positive = 384
    encoder_layers: _Positive = 4
    encoder_attention_heads: _Positive = 6
    encoder_ffn_dim: _Positive = 1536
    decoder_layers: _Positive = 4
    decoder_attention_heads: _Positive = 6
    decoder_ffn_dim: _Positive = 1536
    max_source_positions: _Positive = 1500
    max_target_positions: _Positive = 448
    activation_function: str = "gelu"
    tie_word_embeddings: bool = True
    spectrogram: Spectrogram = Spectrogram()

    def __post_init__(self) -> None:
        if self.architectures and self.architectures[0] != _ARCHITECTURE:
            raise StartupError(
                f"A {self.architectures[0]} cannot transcribe; use a {_ARCHITECTURE}"
            )
        for num_heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            if self.d_model % num_heads:
                raise StartupError(
                    f"config.json gives {num_heads} heads where d_model is {self.d_model}; they "
                    "must divide it"
                )

    @property
    def window_frames(self) -> int:
        return self.max_source_positions * FRAMES_PER_ROW

    @property
    def window_samples(self) -> int:
        return self.window_frames * self.spectrogram.hop_length


class _Decoding(msgspec.Struct):
    """Of generation_config.json. Older checkpoints have some of it in config.json."""

    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: _Natural | None = None
    is_multilingual: bool | None = None
    language: str | None = None


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def is_speech(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "whisper"


def read_config(folder: Path) -> WhisperConfig:
    config = read_as(folder / "config.json", WhisperConfig)
    if not (path := folder / _FEATURES_FILE).exists():
        return config
    return msgspec.structs.replace(config, spectrogram=read_as(path, Spectrogram))


def read_traits(folder: Path, config: WhisperConfig) -> SpeechTraits:
    """Control tokens are found by their text, since many a generation_config.json omits them."""
    added_tokens = read_as(folder / "tokenizer.json", _Tokenizer).added_tokens
    ids = {x.content.strip("<|>"): x.id for x in added_tokens if x.id < config.vocab_size}

    def id_of(name: str) -> int:
        if name not in ids:
            raise StartupError(
                f"The tokenizer lacks Whisper's <|{name}|>; name the model's own with --tokenizer"
            )
        return ids[name]

    def known(token_ids: list[int] | None) -> tuple[int, ...]:
        return tuple(x for x in token_ids or () if 0 <= x < config.vocab_size)

    decoding, start_id = _read_decoding(folder), id_of("startoftranscript")
    language_ids, task_ids = {}, {}
    is_multilingual = decoding.is_multilingual
    if config.vocab_size > _ENGLISH_VOCAB_SIZE if is_multilingual is None else is_multilingual:
        task_ids = {task: id_of(task) for task in ("transcribe", "translate")}
        between = range(start_id + 1, min(task_ids.values()))
        language_ids = {code: token_id for code, token_id in ids.items() if token_id in between}
    spectrogram = config.spectrogram
    return SpeechTraits(
        sample_rate=spectrogram.sampling_rate,
        window_samples=config.window_samples,
        seconds_per_timestamp=FRAMES_PER_ROW * spectrogram.hop_length / spectrogram.sampling_rate,
        start_id=start_id,
        previous_id=id_of("startofprev"),
        no_timestamps_id=id_of("notimestamps"),
        no_speech_id=ids.get("nospeech", ids.get("nocaptions")),
        language_ids=language_ids,
        task_ids=task_ids,
        default_language=_language_code(decoding.language, language_ids),
        suppressed_ids=known(decoding.suppress_tokens),
        first_suppressed_ids=known(decoding.begin_suppress_tokens),
        max_first_timestamp=decoding.max_initial_timestamp_index,
        fft_size=spectrogram.n_fft,
        num_mel_bins=config.num_mel_bins,
    )


def _read_decoding(folder: Path) -> _Decoding:
    if not (path := folder / generation_config.FILE_NAME).exists():
        return read_as(folder / "config.json", _Decoding)
    older: dict[str, Any] = read_json(folder / "config.json")
    return read_as(path, _Decoding, "correct that value", lambda own: older | own)


def _language_code(language: str | None, language_ids: dict[str, int]) -> str | None:
    """A model that was tuned for one language has its name, its code or its token there."""
    if language is None or not language_ids:
        return None
    if (code := language.lower().strip("<|>")) not in language_ids:
        by_name = "transformers.models.whisper.tokenization_whisper:TO_LANGUAGE_CODE"
        code = pkgutil.resolve_name(by_name).get(code, code)  # takes seconds to import
    if code not in language_ids:
        raise StartupError(
            f"{generation_config.FILE_NAME} names the language {language!r}, which the model "
            "lacks; give a code such as en there, or null"
        )
    return code
