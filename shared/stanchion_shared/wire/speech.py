"""Speech to text. A sequence hears one window of audio, whose bytes its worker fetches."""

import msgspec

SPEECH = "speech"  # the feature of workers that honour `SequenceSpec.audio`


class SpeechTraits(msgspec.Struct, frozen=True):
    """What a Whisper model hears, and the tokens by which it is steered."""

    sample_rate: int
    window_samples: int  # the most that a sequence hears
    seconds_per_timestamp: float
    start_id: int  # of a transcript
    previous_id: int  # opens the text that came before
    no_timestamps_id: int  # the timestamps follow it, from 0 s on
    no_speech_id: int | None
    language_ids: dict[str, int]  # by code, such as "en"; empty if it knows only English
    task_ids: dict[str, int]  # "transcribe" and "translate"; likewise
    default_language: str | None = None  # the code of one that it was tuned for
    suppressed_ids: tuple[int, ...] = ()  # in all of a transcript
    first_suppressed_ids: tuple[int, ...] = ()  # as its first token
    max_first_timestamp: int | None = None  # counted from that of 0 s
    fft_size: int = 400
    num_mel_bins: int = 80


class AudioWindow(msgspec.Struct, frozen=True):
    """In MessagePack, these are the bytes that a worker fetches."""

    samples: bytes  # mono little-endian int16 at the model's rate; no more than a window holds
    # Of a file that is longer than a window. Whisper then pads the features, and not the samples.
    is_excerpt: bool = False
    # An excerpt's features are cut from those of its whole file, so it comes with some of the rest.
    before: bytes = b""  # whole hops
    after: bytes = b""
    peak: float | None = None  # log10 of the file's largest mel power; None if all of it is here


class Audio(msgspec.Struct, frozen=True, omit_defaults=True):
    digest: str  # `media_digest` of its `AudioWindow`
    # With a transcript the model's own rules apply: some tokens are suppressed, and timestamps
    # come in order and in pairs. Without, as in detecting the language, any token may be drawn.
    is_transcribed: bool = True
    has_timestamps: bool = False
