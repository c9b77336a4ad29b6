"""Gives every request that carries work a span, a count and a log line."""

import logging
import time

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stanchion_gateway.http.errors import CLIENT_CLOSED_REQUEST
from stanchion_gateway.pipeline import genai_attributes
from stanchion_gateway.pipeline.observation import Exchange, observed_exchange
from stanchion_shared.telemetry.tracing import Tracer, mark_failed

log = logging.getLogger(__name__)


class ObserveRequests:
    """Wraps the whole app, so that it also sees a refused key and a crash."""

    def __init__(self, app: ASGIApp, tracer: Tracer, registry: CollectorRegistry) -> None:
        self._app = app
        self._tracer = tracer
        self._requests = Counter(
            "stanchion_requests",
            "POST requests ended, by outcome and error code",
            ["status", "code"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] == "/ping":
            return await self._app(scope, receive, send)
        exchange, started_at = Exchange(), time.monotonic()

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
            elif not message.get("more_body"):
                exchange.is_complete = True
            await send(message)

        span = self._tracer.begin_trace("POST", Headers(scope=scope))
        token = observed_exchange.set(exchange)
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                await self._app(scope, receive, watch)
            finally:
                observed_exchange.reset(token)
                self._report(exchange, scope["path"][:100], span, time.monotonic() - started_at)

    def _report(self, exchange: Exchange, path: str, span: trace.Span, elapsed_s: float) -> None:
        status, code = _outcome(exchange)
        self._requests.labels(status, code).inc()
        log.log(
            logging.WARNING if status >= 500 else logging.DEBUG,
            "POST %r ended with %s after %.3f s",
            *(path, f"{status} {code}".strip(), elapsed_s),
            extra={"request_id": exchange.request_id, "fields": {"status": status, "code": code}},
        )
        if not span.is_recording():
            return
        span.set_attributes({"http.request.method": "POST", "url.path": path})
        if exchange.status is not None:
            span.set_attribute("http.response.status_code", exchange.status)
        if job := exchange.job:
            span.update_name(genai_attributes.span_name(job))
            span.set_attributes(genai_attributes.request_attributes(job, exchange.request_id))
        if pooled := exchange.pooling_job:
            span.update_name(f"{pooled.operation} {pooled.model.card.model}")
            span.set_attributes(genai_attributes.pooling_attributes(pooled, exchange.request_id))
        if exchange.run:
            span.set_attributes(genai_attributes.response_attributes(exchange.run))
        if status >= 500:
            mark_failed(span, code)
        elif code:
            span.set_attribute("error.type", code)  # the client's doing, so the span has not failed


def _outcome(exchange: Exchange) -> tuple[int, str]:
    """A stream that fails has already said 200, and counts as what it would have said."""
    if exchange.problem:
        return exchange.problem.status, exchange.problem.code
    if exchange.status in (None, CLIENT_CLOSED_REQUEST) or not exchange.is_complete:
        return CLIENT_CLOSED_REQUEST, "client_closed_request"
    return exchange.status or 200, ""
