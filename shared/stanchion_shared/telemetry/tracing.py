"""Spans, and the header that carries their context from one service to the next.

The gateway alone decides whether a request is traced. The others start a span only for a message
that came with a context, so an untraced request costs them one comparison.
"""

import asyncio
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

from stanchion_shared import __version__
from stanchion_shared.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Headers = dict[str, str] | None

_FLUSH_S = 2.0
_propagator = TraceContextTextMapPropagator()


class Tracer:
    """One service's. It is not the global one, since `serve` has four services in a process."""

    def __init__(self, role: str, instance_id: str) -> None:
        self._provider = _open_provider(role, instance_id) if _is_configured() else None
        self._tracer = self._provider.get_tracer("stanchion") if self._provider else None

    def begin_trace(self, name: str, http_headers: Mapping[str, str]) -> Span:
        """Starts a request's span, within its client's trace if the headers name one."""
        if self._tracer is None:
            return INVALID_SPAN
        caller = _propagator.extract(http_headers, Context())
        return self._tracer.start_span(name, caller, SpanKind.SERVER)

    def follow(self, name: str, headers: Headers, attributes: Attributes = None) -> Span:
        """Starts a span under the one that a message's headers name."""
        if self._tracer is None or not headers:
            return INVALID_SPAN
        parent = _propagator.extract(headers, Context())
        return self._tracer.start_span(name, parent, attributes=attributes)

    async def close(self) -> None:
        """Exports what is left, but does not let a dead collector hold up the exit."""
        if self._provider is not None:
            flush = threading.Thread(target=self._provider.shutdown, daemon=True)
            self._provider = self._tracer = None
            flush.start()
            await asyncio.to_thread(flush.join, _FLUSH_S)


def headers_of(span: Span) -> Headers:
    if not span.is_recording():
        return None
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    # A client's `tracestate` can outgrow the room that the bus leaves for headers.
    return {"traceparent": carrier["traceparent"]}


def current_headers() -> Headers:
    return headers_of(trace.get_current_span())


def mark_failed(span: Span, code: str) -> None:
    """Takes a code and no message, which might quote the request."""
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR, code)


def _otlp_variable(name: str) -> str:
    variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, variables)), "")


def _is_configured() -> bool:
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporter not in ("", "otlp"):
        raise StartupError(f"OTEL_TRACES_EXPORTER must be otlp or none, got {exporter!r}")
    return bool(exporter or _otlp_variable("ENDPOINT"))


def _open_provider(role: str, instance_id: str) -> "TracerProvider":
    # Imported here, so that a server without a collector never loads them.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if (protocol := _otlp_variable("PROTOCOL")) not in ("", "http/protobuf"):
        raise StartupError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, got {protocol!r}; "
            "collectors take that on port 4318"
        )
    defaults = {
        "service.name": f"stanchion-{role}",
        "service.version": __version__,
        "service.instance.id": instance_id,
    }
    resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
