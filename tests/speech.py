"""Synthesised speech, and files of it. Samples are mono int16 at `RATE`, as Whisper hears them."""

import io
import subprocess
from functools import cache

import av
import numpy as np

RATE = 16_000
SENTENCES = (
    "It is very nice today, so we will walk to the station.",
    "Please call me back before seven in the evening.",
    "My brother works in a small office near the river.",
    "We need to buy some milk and coffee for the morning.",
    "She opened the window and looked at the garden.",
    "The meeting has been moved to next Friday afternoon.",
    "Thank you very much for your help with this project.",
    "There are many different ways to answer this question.",
)
GERMAN = "Guten Morgen, ich habe heute keine Zeit, weil ich arbeiten muss."
# By a file's usual ending: FFmpeg's names of its container and its codec.
KINDS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "flac": ("flac", "flac"),
    "webm": ("webm", "libopus"),
}


@cache
def speak(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "145", "--stdin", "--stdout"]
    wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(wav)) as file:
        frames = [out for frame in [*file.decode(), None] for out in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    samples.flags.writeable = False
    return samples


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.int16)


def speak_for(seconds, first=0):
    """Whole sentences with pauses between them, for at least so long."""
    parts = []
    while sum(map(len, parts)) < seconds * RATE:
        parts += [speak(SENTENCES[(first + len(parts) // 2) % len(SENTENCES)]), silence(0.5)]
    return np.concatenate(parts)


def as_floats(samples):
    """For transformers' feature extractor."""
    return samples.astype(np.float32) / 32768


def audio_file(samples, kind="wav", rate=None, layout="mono", codec=None, options=None):
    """`options` are the container's. By default a 16-bit wav or flac holds the very samples."""
    container, usual_codec = KINDS[kind]
    written = io.BytesIO()
    with av.open(written, "w", container, options) as file:
        stream = file.add_stream(codec or usual_codec, rate or RATE, layout=layout)
        for start in range(0, len(samples), RATE):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + RATE], "s16", "mono")
            frame.sample_rate, frame.pts = RATE, start
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return written.getvalue()
