"""A file's sound as mono int16 samples, through PyAV. It runs in a decoder process."""

import os
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import BinaryIO, TypeAlias, cast

import av
import av.filter
import av.logging

# PyAV would import these on first use, when a decoder can no longer open a file.
import av.subtitles.codeccontext
import av.subtitles.stream
from av.container import InputContainer

from stanchion_gateway.audio.audio_errors import FORMATS, damaged, invalid_audio, too_long
from stanchion_gateway.audio.decoder_link import SAMPLE_BYTES
from stanchion_gateway.audio.file_ends import check_end, drop_tag, is_cut_mp3_frame, outruns_header

PIECE_BYTES = 2**16
_DEMUXERS = ("wav", "mp3", "mov", "ogg", "flac", "matroska")
_OPTIONS = {"format_whitelist": ",".join(_DEMUXERS), "protocol_whitelist": "none"}
_TOLERANCE_S = 0.25  # more than an encoder's padding, or a tag that is taken for an mp3 frame
_USUAL_PACKET_S = 0.02
_GUESSED_DURATION = "Estimating duration from bitrate"

Log = list[tuple[int, str, str]]  # FFmpeg's: level, source, message
Packet: TypeAlias = "av.Packet[av.AudioStream]"


def decode(
    file: BinaryIO, rate: int, max_seconds: int, warn: Callable[[str], None]
) -> Iterator[bytes]:
    """Each piece but the last has at least `PIECE_BYTES`."""
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    if not file.seek(0, os.SEEK_END):
        raise invalid_audio(f"is empty; send {FORMATS}")
    drop_tag(file)
    check_end(file)
    num_samples, piece = 0, bytearray()
    with av.logging.Capture() as log, _opened(file, log) as container:
        try:
            for frame in _resampled(_frames(_packets(container, log, warn), warn), rate):
                num_samples += frame.samples
                if num_samples > (max_seconds + _TOLERANCE_S) * rate:
                    raise too_long(max_seconds)
                piece += memoryview(frame.planes[0])[: frame.samples * SAMPLE_BYTES]
                if len(piece) >= PIECE_BYTES:
                    yield bytes(piece)
                    piece.clear()
        except av.FFmpegError as error:
            raise damaged(error.strerror or "it cannot be decoded") from None
    if not num_samples:
        raise invalid_audio("has an audio track with nothing in it; record it again")
    yield bytes(piece)


def _opened(file: BinaryIO, log: Log) -> InputContainer:
    options = _OPTIONS | {"ignore_length": "1"} if outruns_header(file) else _OPTIONS
    file.seek(0)
    try:
        return av.open(file, "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        _raise_logged(log)
        raise invalid_audio(f"is not audio that can be read; send {FORMATS}") from None


def _audio_of(container: InputContainer) -> av.AudioStream:
    stream = container.streams.best("audio")
    if not isinstance(stream, av.AudioStream):
        raise invalid_audio("has no audio track; send one with sound")
    if stream.codec_context is None:
        raise invalid_audio("has an unknown audio codec; convert it to wav, flac or mp3")
    stream.codec_context.thread_count = 1
    return stream


def _packets(container: InputContainer, log: Log, warn: Callable[[str], None]) -> Iterator[Packet]:
    """Raises at their end, if that comes before the one that the file announced."""
    stream, tracks = _audio_of(container), list(container.streams.audio)
    if len(tracks) > 1:
        number = tracks.index(stream) + 1
        warn(f"Only audio track {number} of {len(tracks)} was heard; mix them to have all.")
    is_announced = not any(_GUESSED_DURATION in text for _, _, text in log)
    unit_s, total, last = float(stream.time_base or 0), 0, None
    announced_s = (stream.duration or 0) * unit_s if is_announced else 0
    for packet in container.demux(stream):  # the last is empty, and comes after the file's end
        _raise_logged(log)
        if packet.size:
            total, last = total + (packet.duration or 0), packet
        yield packet
        log.clear()
    span = (last.pts or 0) + (last.duration or 0) - (stream.start_time or 0) if last else 0
    # In other containers a gap may be a pause in the recording.
    if container.format.name == "flac" and (missing_s := (span - total) * unit_s) > _TOLERANCE_S:
        raise damaged(f"{missing_s:.1f} seconds of it are missing")
    if (read_s := max(span, total) * unit_s) < announced_s - _TOLERANCE_S:
        raise damaged(f"it ends after {read_s:.1f} of {announced_s:.1f} seconds")
    if last and container.format.name == "mp3" and is_cut_mp3_frame(bytes(last)):
        # So does a capture of a broadcast, and such a file does not state its length.
        warn("The file ends in the middle of a frame, so it may be incomplete.")


def _raise_logged(log: Log) -> None:
    """A demuxer skips what it cannot read, or stops there, and says so only in the log."""
    for level, source, text in log:
        if level <= av.logging.ERROR and source.partition(",")[0] in _DEMUXERS:
            raise damaged(text.strip().rstrip(".!")[:200]) from None


def _frames(packets: Iterator[Packet], warn: Callable[[str], None]) -> Iterator[av.AudioFrame]:
    """A glitch is passed over, as a player would, but not a stretch of them."""
    lost_s = bad_stretch_s = 0.0
    for packet in packets:
        duration_s = float((packet.duration or 0) * (packet.time_base or 0))
        lost_s += 0 if packet.is_discard else duration_s
        try:
            frames, bad_stretch_s = packet.decode(), 0.0
        except av.InvalidDataError:
            frames, bad_stretch_s = [], bad_stretch_s + (duration_s or _USUAL_PACKET_S)
            if bad_stretch_s > _TOLERANCE_S:
                raise
        lost_s -= sum(frame.samples / frame.sample_rate for frame in frames)
        yield from frames
    if lost_s > _TOLERANCE_S:
        warn(f"{lost_s:.1f} seconds of the file could not be decoded, and were left out.")


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    # Files that were joined may change their rate or channels on the way.
    for _, alike in groupby(frames, lambda x: (x.sample_rate, x.layout.name, x.format.name)):
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in chain(_averaged_if_many(alike), [None]):
            yield from resampler.resample(frame)


def _averaged_if_many(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """The resampler would guess their places, and drop the one that it takes for a subwoofer's."""
    first = next(frames)
    if (num_channels := first.layout.nb_channels) <= 2:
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
