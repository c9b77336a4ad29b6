"""A span for each time that a request's sequences are sent, so that a failover shows as a new one.

A worker that is killed takes its own spans with it. These are what remains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opentelemetry.trace import Span

from stanchion_shared.telemetry import tracing

if TYPE_CHECKING:
    from stanchion_gateway.dispatch.tracking import SequenceState

_FAULTS = frozenset({"worker_lost", "scheduler_lost", "message_lost", "error"})


@dataclass(slots=True)
class _OpenSpan:
    span: Span
    num_unfinished: int


class AttemptSpans:
    """Made in the request's own task, whose span becomes their parent."""

    def __init__(self, tracer: tracing.Tracer, name: str) -> None:
        self._tracer = tracer
        self._name = name
        self._parent = tracing.current_headers()
        self._open: dict[str, _OpenSpan] = {}  # by sequence id

    def begin(self, sequences: Sequence["SequenceState"]) -> tracing.Headers:
        """Returns the headers to send the sequences with."""
        if self._parent is None:
            return None
        for sequence in sequences:
            self.end(sequence, "paused")  # the only way to be sent again without having ended
        attributes = {
            "stanchion.attempt": max(each.attempt for each in sequences),
            "stanchion.sequences": len(sequences),
            "stanchion.resumed_tokens": sum(len(each.output_ids) for each in sequences),
        }
        span = self._tracer.follow(self._name, self._parent, attributes)
        open_span = _OpenSpan(span, len(sequences))
        self._open.update((each.id, open_span) for each in sequences)
        return tracing.headers_of(span)

    def end(self, sequence: "SequenceState", reason: str) -> None:
        if (open_span := self._open.pop(sequence.id, None)) is None:
            return
        if reason in _FAULTS:
            tracing.mark_failed(open_span.span, reason)
        open_span.num_unfinished -= 1
        if not open_span.num_unfinished:
            open_span.span.set_attribute("stanchion.end_reason", reason)
            open_span.span.end()
