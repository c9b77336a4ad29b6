"""What has been heard of a recording so far. It takes tokens, and gives text and segments."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.segments import Span, divide, num_settled, untold_start
from stanchion_gateway.pipeline.speech_plan import SpeechPlan
from stanchion_gateway.text.codec import Detokenizer

_MAX_CRAWLS = 3  # windows in a row that advance by under a second
_MAX_LISTED = 8


class Token(NamedTuple):
    id: int
    logprob: float  # 0 unless the task wants it


class TextDelta(NamedTuple):
    text: str = ""
    tokens: Sequence[Token] = ()


class Segment(NamedTuple):
    """Its last three are its window's."""

    window_start_s: float
    start_s: float
    end_s: float
    text: str
    token_ids: list[int]  # with its timestamps
    mean_logprob: float
    compression_ratio: float
    no_speech_probability: float


@dataclass
class Window:
    start: int  # in samples, as is its length
    length: int
    tokens: list[Token] = field(default_factory=list)  # an end token included
    is_cut: bool = False  # by the limit on tokens
    no_speech_probability: float = 0.0
    num_told: int = 0  # of its tokens


class Transcript:
    def __init__(self, plan: SpeechPlan) -> None:
        self.plan = plan
        self.language = plan.languages[0]
        self.segments: list[Segment] = []
        self.tokens: list[Token] = []  # of the text
        self.usage = Usage(0, 0, 0, 0)
        self.duration_s = 0.0
        self.warnings = [plan.warning]
        self._zero_id = plan.traits.no_timestamps_id + 1
        self._detokenizer = Detokenizer(plan.model.codec.vocabulary.token_bytes)
        self._texts: list[str] = []
        self._held_space = ""
        self._cut_stretches: list[str] = []
        self._num_crawls = 0
        self._retold: list[Token] | None = None

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def is_cut(self) -> bool:
        return bool(self._cut_stretches)

    @property
    def warning(self) -> str:
        stretches = self._cut_stretches
        listed = ", ".join(stretches[:_MAX_LISTED])
        more = f" and {len(stretches) - _MAX_LISTED} more" * (len(stretches) > _MAX_LISTED)
        cut = f"The model reached its limit on tokens, so words may be missing at {listed}{more}."
        return " ".join(filter(None, [*self.warnings, cut * self.is_cut]))

    def read(self, window: Window) -> TextDelta:
        """The news of a window that is still being written."""
        return self._tell(window, num_settled(self._body(window), self._zero_id))

    def close(self, window: Window) -> tuple[TextDelta, int | None]:
        """The rest of its text, and its samples that have been heard, or None for all."""
        traits, token_ids = self.plan.traits, self._body(window)
        must_finish = self._num_crawls >= _MAX_CRAWLS
        spans, resumes_at = divide(
            token_ids, self._zero_id, is_cut=window.is_cut, must_finish=must_finish
        )
        self._add_segments(window, token_ids, spans)
        delta = self._tell(window, spans[-1].tokens.stop)
        if resumes_at is not None:
            resumes_s = resumes_at * traits.seconds_per_timestamp
            self._num_crawls = self._num_crawls + 1 if resumes_s < 1 else 0
            return delta, round(resumes_s * traits.sample_rate)
        self._num_crawls = 0
        if window.is_cut:
            start_s, end_s = self._time(window, spans[-1].start), self._time(window, None)
            self._cut_stretches.append(f"{start_s:.0f}-{end_s:.0f} s")
        return delta, None

    def begin_again(self) -> None:
        """After a text without timestamps was cut. That stays, and `finish` adds what it lacks."""
        self._retold = []
        self._cut_stretches.clear()

    def finish(self) -> TextDelta:
        rest: list[Token] = []
        if (retold := self._retold) is not None:
            start = untold_start([t.id for t in self.tokens], [t.id for t in retold])
            if start is None:
                self._cut_stretches = [f"0-{self.duration_s:.0f} s"]
            else:
                rest = retold[start:]
        return TextDelta(self._show(rest) + self._append(self._detokenizer.flush()), rest)

    def _body(self, window: Window) -> list[int]:
        end_ids = self.plan.model.codec.eos_token_ids
        return [token.id for token in window.tokens if token.id not in end_ids]

    def _tell(self, window: Window, num_tokens: int) -> TextDelta:
        tokens = [t for t in window.tokens[window.num_told : num_tokens] if self._is_text(t.id)]
        window.num_told = max(window.num_told, num_tokens)
        if self._retold is None:
            return TextDelta(self._show(tokens), tokens)
        self._retold += tokens
        return TextDelta()

    def _show(self, tokens: list[Token]) -> str:
        self.tokens += tokens
        return self._append("".join(self._detokenizer.feed(token.id) for token in tokens))

    def _append(self, text: str) -> str:
        """The whole has no space at either end, so a delta's last waits for what follows it."""
        text = self._held_space + text if self._texts else text.lstrip()
        shown = text.rstrip()
        self._held_space = text[len(shown) :]
        if shown:
            self._texts.append(shown)
        return shown

    def _add_segments(self, window: Window, token_ids: list[int], spans: list[Span]) -> None:
        whole = self._bytes_of(token_ids).strip()
        figures = (
            fmean([token.logprob for token in window.tokens] or [0]),
            len(whole) / len(zlib.compress(whole)),
            window.no_speech_probability,
        )
        for span in spans:
            own_ids = token_ids[span.tokens]
            text = self._bytes_of(own_ids).decode(errors="replace")
            if text.strip():
                times = (self._time(window, at) for at in (0, span.start, span.end))
                window_start_s, start_s, end_s = times
                segment = Segment(window_start_s, start_s, end_s, text, own_ids, *figures)
                self.segments.append(segment)

    def _time(self, window: Window, timestamp: int | None) -> float:
        """The model may name a time past the end of the audio."""
        traits = self.plan.traits
        offset_s = window.length / traits.sample_rate
        if timestamp is not None:
            offset_s = min(offset_s, timestamp * traits.seconds_per_timestamp)
        return round(window.start / traits.sample_rate + offset_s, 3)

    def _bytes_of(self, token_ids: list[int]) -> bytes:
        token_bytes = self.plan.model.codec.vocabulary.token_bytes
        return b"".join(token_bytes[i] for i in token_ids if self._is_text(i))

    def _is_text(self, token_id: int) -> bool:
        """Whisper's control tokens all follow its words."""
        return token_id < self.plan.traits.start_id
