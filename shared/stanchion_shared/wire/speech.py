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


class Audio(msgspec.Struct, frozen=True, omit_defaults=True):
    digest: str  # `media_digest` of the window, as mono little-endian int16 at the model's rate
    # With a transcript the model's own rules apply: some tokens are suppressed, and timestamps
    # come in order and in pairs. Without, as in detecting the language, any token may be drawn.
    is_transcribed: bool = True
    has_timestamps: bool = False
