"""Gives a request, or a batch's line, a span, a count and its lines in the logs.

A span has OpenTelemetry's GenAI attributes, as of semantic conventions 1.41, which are not yet
stable. No text of a request or an answer goes into one, so stop sequences are left out.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter

from stanchion_gateway.pipeline.access_log import AccessLog
from stanchion_gateway.pipeline.encoder_plan import EncoderPlan
from stanchion_gateway.pipeline.events import NO_USAGE, Run, Usage
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.pipeline.speech_plan import SpeechPlan
from stanchion_gateway.pipeline.tasks import Chat
from stanchion_gateway.pipeline.transcript import Transcript
from stanchion_shared.errors import Problem
from stanchion_shared.telemetry.logs import current_request_id
from stanchion_shared.telemetry.tracing import Tracer, mark_failed

log = logging.getLogger(__name__)

CLIENT_CLOSED_REQUEST = 499

AnyPlan = Plan | EncoderPlan | SpeechPlan


@dataclass(slots=True)
class Observation:
    request_id: str = ""
    callers_id: str = ""  # its X-Request-Id
    client: str = ""  # an address
    key_name: str = ""
    model: str = ""
    usage: Usage = NO_USAGE
    headers: dict[str, str] = field(default_factory=dict)  # for the response, whichever it is
    plan: AnyPlan | None = None
    run: Run | None = None
    transcript: Transcript | None = None
    problem: Problem | None = None
    status: int | None = None  # None until the response begins
    is_complete: bool = False  # whether all of the response was sent
    is_handed_on: bool = False  # to a later run, which will count the request when it ends it

    def outcome(self) -> tuple[int, str]:
        """A stream that fails has already said 200, and counts as what it would have said."""
        if self.problem:
            return self.problem.status, self.problem.code
        if self.status in (None, CLIENT_CLOSED_REQUEST) or not self.is_complete:
            return CLIENT_CLOSED_REQUEST, "client_closed_request"
        return self.status or 200, ""


_current: ContextVar[Observation] = ContextVar("observation")


def current_observation() -> Observation:
    """For a request that is not observed, one that nobody reads."""
    return _current.get(None) or Observation()


@contextmanager
def serving(plan: AnyPlan, request_id: str) -> Iterator[None]:
    """Names the request in its observation, and in whatever the block logs."""
    seen, token = current_observation(), current_request_id.set(request_id)
    seen.plan, seen.request_id = plan, request_id
    try:
        yield
    finally:
        current_request_id.reset(token)


class Observer:
    def __init__(
        self, tracer: Tracer, registry: CollectorRegistry, access_log: AccessLog | None = None
    ) -> None:
        self._tracer = tracer
        self._access_log = access_log
        text = "POST requests ended, by outcome and error code"
        self._requests = Counter("stanchion_requests", text, ["status", "code"], registry=registry)

    @contextmanager
    def observe(
        self, path: str, headers: Mapping[str, str], method: str = "POST", is_poll: bool = False
    ) -> Iterator[Observation]:
        """Only work is traced and counted. A poll is not even logged, unless it is refused."""
        seen, started_at, path = Observation(), time.monotonic(), path[:100]
        is_work = method == "POST" and not is_poll
        span = self._tracer.begin_trace("POST", headers) if is_work else trace.INVALID_SPAN
        token = _current.set(seen)
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield seen
            finally:
                _current.reset(token)
                elapsed_s = time.monotonic() - started_at
                if is_work:
                    self._report(seen, path, span, elapsed_s)
                if self._access_log and (not is_poll or seen.status in (401, 403)):
                    self._access_log.write(_access_line(seen, method, path, elapsed_s))

    def _report(self, seen: Observation, path: str, span: trace.Span, elapsed_s: float) -> None:
        status, code = seen.outcome()
        if not seen.is_handed_on:
            self._requests.labels(status, code).inc()
        log.log(
            logging.WARNING if status >= 500 else logging.DEBUG,
            "POST %r ended with %s after %.3f s",
            *(path, f"{status} {code}".strip(), elapsed_s),
            extra={"request_id": seen.request_id, "fields": {"status": status, "code": code}},
        )
        if not span.is_recording():
            return
        span.set_attributes({"http.request.method": "POST", "url.path": path})
        if seen.callers_id:
            span.set_attribute("http.request.header.x-request-id", [seen.callers_id])
        if seen.status is not None:
            span.set_attribute("http.response.status_code", seen.status)
        if seen.plan:
            _describe_plan(span, seen.plan, seen.request_id)
        if seen.run:
            span.set_attribute("gen_ai.response.finish_reasons", seen.run.finish_reasons)
            _describe_usage(span, seen.run.usage())
        if seen.transcript:
            span.set_attribute("stanchion.audio.duration_s", seen.transcript.duration_s)
            _describe_usage(span, seen.transcript.usage)
        if status >= 500:
            mark_failed(span, code)
        elif code:
            span.set_attribute("error.type", code)  # the client's doing, so the span has not failed


def _access_line(seen: Observation, method: str, path: str, elapsed_s: float) -> dict[str, object]:
    (status, code), usage = seen.outcome(), seen.usage
    return {
        "request_id": seen.request_id,
        "x_request_id": seen.callers_id,
        "client": seen.client,
        "key": seen.key_name,
        "method": method,
        "path": path,
        "model": seen.model,
        "status": status,
        "code": code,
        "duration_s": round(elapsed_s, 3),
        "prompt_tokens": usage.num_prompt_tokens,
        "cached_tokens": usage.num_cached_tokens,
        "generated_tokens": usage.num_completion_tokens,
        **({"audio_seconds": round(seen.transcript.duration_s, 3)} if seen.transcript else {}),
    }


def _describe_plan(span: trace.Span, plan: AnyPlan, request_id: str) -> None:
    if isinstance(plan, EncoderPlan):
        operation, model = plan.task.operation, plan.card.model
        span.set_attribute("gen_ai.usage.input_tokens", plan.num_tokens)
    elif isinstance(plan, SpeechPlan):
        operation, model = plan.task.work, plan.model.name
        span.set_attribute("gen_ai.request.temperature", plan.sampling.temperature)
        span.set_attribute("gen_ai.request.stream", plan.task.is_streamed)
    else:
        operation = "chat" if isinstance(plan.task.prompt, Chat) else "text_completion"
        model, spec = plan.model.name, plan.specs[0]
        span.set_attributes(
            {
                "gen_ai.output.type": "json" if plan.layout.is_json else "text",
                "gen_ai.request.max_tokens": spec.max_tokens,
                "gen_ai.request.temperature": spec.sampling.temperature,
                "gen_ai.request.top_p": spec.sampling.top_p,
                "gen_ai.request.top_k": spec.sampling.top_k,
                "gen_ai.request.seed": spec.sampling.seed,
                "gen_ai.request.stream": plan.task.is_streamed,
                "gen_ai.request.choice.count": plan.task.n,
                "gen_ai.response.model": model,
            }
        )
    span.update_name(f"{operation} {model}")
    span.set_attributes({"gen_ai.operation.name": operation, "gen_ai.provider.name": "stanchion"})
    span.set_attributes({"gen_ai.request.model": model, "gen_ai.response.id": request_id})


def _describe_usage(span: trace.Span, usage: Usage) -> None:
    span.set_attribute("gen_ai.usage.input_tokens", usage.num_prompt_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", usage.num_completion_tokens)
    span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.num_cached_tokens)
