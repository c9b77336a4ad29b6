"""A file's sound as mono int16 samples, through PyAV. It runs in a decoder process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import BinaryIO, cast

import av
import av.filter
import av.logging

# PyAV would import these on first use, when a decoder can no longer open a file.
import av.subtitles.codeccontext
import av.subtitles.stream

from stanchion_gateway.audio.audio_errors import FORMATS, damaged, invalid_audio, too_long
from stanchion_gateway.audio.file_ends import check_end, drop_tag, is_cut_mp3_frame

_DEMUXERS = ("wav", "mp3", "mov", "ogg", "flac", "matroska")
_OPTIONS = {"format_whitelist": ",".join(_DEMUXERS), "protocol_whitelist": "none"}
_TOLERANCE_S = 0.25  # more than an encoder's padding, or a tag that is taken for an mp3 frame
_MAX_PLACED_CHANNELS = 8
_GUESSED_DURATION = "Estimating duration from bitrate"

Log = list[tuple[int, str, str]]  # FFmpeg's: level, source, message


def decode(
    file: BinaryIO, rate: int, max_seconds: int, warn: Callable[[str], None]
) -> Iterator[bytes]:
    """What the container shows to be wrong is raised before the first sample."""
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    if not file.seek(0, os.SEEK_END):
        raise invalid_audio(f"is empty; send {FORMATS}")
    drop_tag(file)
    check_end(file)
    with _opened(file) as (stream, packets, log):
        last = _check_length(stream, packets, log, max_seconds)
        if stream.container.format.name == "mp3" and is_cut_mp3_frame(last):
            # So does a capture of a broadcast, and such a file does not state its length.
            warn("The file ends in the middle of a frame, so it may be incomplete.")
    num_samples = 0
    with _opened(file) as (_, packets, _):
        for frame in _resampled(_frames(packets), rate):
            num_samples += frame.samples
            if num_samples > (max_seconds + _TOLERANCE_S) * rate:
                raise too_long(max_seconds)
            yield bytes(frame.planes[0])[: 2 * frame.samples]
    if not num_samples:
        raise invalid_audio("has an audio track with nothing in it; record it again")


@contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[av.AudioStream, Iterator[av.Packet], Log]]:
    file.seek(0)
    with av.logging.Capture() as log:
        try:
            container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError):
            _raise_logged(log)
            raise invalid_audio(f"is not audio that can be read; send {FORMATS}") from None
        with container:
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream):
                raise invalid_audio("has no audio track; send one with sound")
            if stream.codec_context is None:
                raise invalid_audio("has an unknown audio codec; convert it to wav, flac or mp3")
            stream.codec_context.thread_count = 1
            try:
                yield stream, _packets(container.demux(stream), log), log
            except av.FFmpegError as error:
                raise damaged(error.strerror or "it cannot be decoded") from None


def _packets(demuxed: Iterator[av.Packet], log: Log) -> Iterator[av.Packet]:
    for packet in demuxed:  # the last is empty, and comes after the file's end
        _raise_logged(log)
        log.clear()
        yield packet


def _raise_logged(log: Log) -> None:
    """A demuxer skips what it cannot read, or stops there, and says so only in the log."""
    for level, source, text in log:
        if level <= av.logging.ERROR and source.partition(",")[0] in _DEMUXERS:
            raise damaged(text.strip().rstrip(".!")[:200]) from None


def _check_length(
    stream: av.AudioStream, packets: Iterator[av.Packet], log: Log, max_seconds: int
) -> bytes:
    """Returns the last packet."""
    is_announced = not any(_GUESSED_DURATION in text for _, _, text in log)
    unit_s, start = float(stream.time_base or 0), stream.start_time or 0
    announced_s = (stream.duration or 0) * unit_s if is_announced else 0
    sound_s, end_s, last = 0.0, 0.0, b""
    for packet in packets:
        sound_s += (packet.duration or 0) * unit_s
        if sound_s > max_seconds + _TOLERANCE_S:
            raise too_long(max_seconds)
        if packet.pts is not None:
            end_s = (packet.pts + (packet.duration or 0) - min(start, 0)) * unit_s
            last = bytes(packet)
    if max(sound_s, end_s) < announced_s - _TOLERANCE_S:
        raise damaged(f"it ends after {end_s:.1f} of {announced_s:.1f} seconds")
    return last


def _frames(packets: Iterator[av.Packet]) -> Iterator[av.AudioFrame]:
    lost_s = 0.0
    for packet in packets:
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            lost_s += float(packet.duration * packet.time_base) if packet.duration else 0.02
            if lost_s > _TOLERANCE_S:
                raise


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    # Files that were joined may change their rate or channels on the way.
    for _, alike in groupby(frames, lambda x: (x.sample_rate, x.layout.name, x.format.name)):
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in chain(_averaged_if_many(alike), [None]):
            yield from resampler.resample(frame)


def _averaged_if_many(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """The resampler mixes only channels whose places it knows, unlike a field recorder's tracks."""
    first = next(frames)
    if (num_channels := first.layout.nb_channels) <= _MAX_PLACED_CHANNELS:
        yield from chain([first], frames)
        return
    graph = av.filter.Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add_abuffer(
            sample_rate=first.sample_rate, format=first.format.name, layout=first.layout.name
        ),
        graph.add("pan", "mono|c0<" + "+".join(f"c{i}" for i in range(num_channels))),
        graph.add("abuffersink"),
    ).configure()
    for frame in chain([first], frames):
        graph.push(frame)
        yield cast(av.AudioFrame, graph.pull())
