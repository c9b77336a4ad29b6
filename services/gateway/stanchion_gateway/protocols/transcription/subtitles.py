"""Segments as SubRip and as WebVTT."""

import html
from collections.abc import Sequence

from stanchion_gateway.pipeline.transcript import Segment


def srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(s, '.')}\n{html.escape(_line(s), quote=False)}\n\n" for s in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """An empty line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    return f"{_clock(segment.start_s, point)} --> {_clock(segment.end_s, point)}"


def _clock(time_s: float, point: str) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{point}{milliseconds:03}"
