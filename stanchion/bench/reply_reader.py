"""Turns the bytes of a streamed reply, and the times at which they came, into a `Reply`."""

import itertools
from dataclasses import dataclass
from typing import Any

import msgspec


class RequestFailedError(Exception):
    """A request was refused, cut short, or answered in a way that cannot be measured."""


@dataclass(frozen=True)
class Reply:
    """Times are seconds on one monotonic clock.

    An arrival is a read that brought text. It may hold several tokens, and a token may have no
    text, so tokens are only ever counted from `usage`.
    """

    sent_at: float
    arrivals: list[float]  # never empty: a reply without text arrives when it finishes
    running_counts: list[int]  # tokens so far at each arrival; empty unless the server tells
    finished_at: float
    num_prompt_tokens: int
    num_output_tokens: int
    num_cached_tokens: int | None

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent_at

    @property
    def per_token_s(self) -> float | None:
        if self.num_output_tokens < 2:
            return None
        return (self.finished_at - self.arrivals[0]) / (self.num_output_tokens - 1)


def gaps_between(arrivals: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(arrivals)]


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        if (delta := self.delta) is None:
            return bool(self.text)
        return bool(delta.content or delta.reasoning or delta.reasoning_content)


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def error_message(body: bytes) -> str:
    """The message of an OpenAI error object, or else the start of the body."""
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError, msgspec.DecodeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300] or "no reason given"


class ReplyReader:
    def __init__(self, sent_at: float) -> None:
        self._sent_at = sent_at
        self._unfinished_line = b""
        self._arrivals: list[float] = []
        self._running_counts: list[int] = []
        self._finished_at: float | None = None
        self._usage: _Usage | None = None

    def feed(self, data: bytes, now: float) -> bool:
        """Returns whether text arrived.

        Events that come together are one arrival, so a server that sends a burst of tokens as
        one event and a server that sends it as several get the same figures.
        """
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        has_text = False
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"[DONE]", b""):
                has_text |= self._read_event(event, now)
        if has_text:
            self._arrivals.append(now)
            if self._usage:
                self._running_counts.append(self._usage.completion_tokens)
        return has_text

    def finish(self) -> Reply:
        if self._finished_at is None:
            raise RequestFailedError("the stream ended before any finish_reason")
        if self._usage is None:
            raise RequestFailedError(
                "the stream held no usage; the server must support stream_options.include_usage"
            )
        details = self._usage.prompt_tokens_details
        is_counted = len(self._running_counts) == len(self._arrivals)
        return Reply(
            sent_at=self._sent_at,
            arrivals=self._arrivals or [self._finished_at],
            running_counts=self._running_counts if is_counted else [],
            finished_at=self._finished_at,
            num_prompt_tokens=self._usage.prompt_tokens,
            num_output_tokens=self._usage.completion_tokens,
            num_cached_tokens=details.cached_tokens if details else None,
        )

    def _read_event(self, event: bytes, now: float) -> bool:
        try:
            chunk = _decode_chunk(event)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestFailedError(
                f"unreadable event ({error}): {error_message(event)}"
            ) from None
        if chunk.error is not None:
            raise RequestFailedError(f"the stream ended in an error: {error_message(event)}")
        if chunk.usage:
            self._usage = chunk.usage
        if not chunk.choices:
            return False
        if chunk.choices[0].finish_reason:
            self._finished_at = now
        return chunk.choices[0].has_text
