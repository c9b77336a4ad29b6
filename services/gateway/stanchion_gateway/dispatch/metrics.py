"""The fleet's figures, under vLLM's names where it has them, and the periodic log line."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stanchion_gateway.dispatch.flight import Flight
from stanchion_shared.messages import Heartbeat, Load

log = logging.getLogger(__name__)

_LOG_EVERY_S = 5.0
_LABELS = ["model_name"]
_REQUEST_BUCKETS = [0.01 * 2**power for power in range(16)]
_FIRST_TOKEN_BUCKETS = [0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]
_TOKEN_BUCKETS = [0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5]
_LENGTH_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


@dataclass(slots=True)
class _Tally:
    """One model's traffic since the last log line."""

    generated: Counter  # already labelled: these two are touched for every token
    token_gap: Histogram
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0


class TrafficMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, [*_LABELS, *labels], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"vllm:{name}", text, _LABELS, registry=registry)

        def histogram(name: str, text: str, buckets: list[float]) -> Histogram:
            return Histogram(f"vllm:{name}", text, _LABELS, registry=registry, buckets=buckets)

        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not")
        self._generated = counter("vllm:generation_tokens", "Tokens generated")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache")
        self._ends = counter("vllm:request_success", "Sequences ended", "finished_reason")
        self._retries = counter("stanchion_failovers", "Sequences sent again", "reason")
        self._running = gauge("num_requests_running", "Sequences that hold blocks")
        self._waiting = gauge("num_requests_waiting", "Sequences queued at schedulers and workers")
        self._usage = gauge("kv_cache_usage_perc", "Share of blocks held by sequences, 0 to 1")
        self._workers = Gauge("stanchion_workers", "Workers ready", _LABELS, registry=registry)
        self.paused = Gauge(
            "stanchion_paused_requests", "Requests waiting for a slow reader", registry=registry
        )
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token", _FIRST_TOKEN_BUCKETS
        )
        self._token_gap = histogram(
            "inter_token_latency_seconds", "Between outputs", _TOKEN_BUCKETS
        )
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "Mean after the first token", _TOKEN_BUCKETS
        )
        self._duration = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token", _REQUEST_BUCKETS
        )
        self._prompt_length = histogram("request_prompt_tokens", "Prompt length", _LENGTH_BUCKETS)
        self._length = histogram("request_generation_tokens", "Output length", _LENGTH_BUCKETS)
        self._tallies: dict[str, _Tally] = {}
        self._logged_at = time.monotonic()

    def count_output(self, flight: Flight, num_tokens: int, now: float) -> None:
        if flight.request.is_warm_up:
            return
        model = flight.request.card.model
        if (tally := self._tallies.get(model)) is None:
            tally = _Tally(self._generated.labels(model), self._token_gap.labels(model))
            self._tallies[model] = tally
        tally.generated.inc(num_tokens)
        tally.num_generated_tokens += num_tokens
        if flight.output_ids:
            tally.token_gap.observe(now - flight.last_token_at)
        else:
            num_prompt, num_cached = len(flight.spec.prompt_ids), flight.num_cached_tokens or 0
            tally.num_prompt_tokens += num_prompt
            tally.num_cached_tokens += num_cached
            self._prompt_tokens.labels(model).inc(num_prompt)
            self._queries.labels(model).inc(num_prompt)
            self._hits.labels(model).inc(num_cached)
            self._first_token.labels(model).observe(now - flight.request.started_at)
            flight.first_token_at = now
        flight.last_token_at = now

    def count_end(self, flight: Flight, reason: str) -> None:
        if flight.request.is_warm_up:
            return
        model, num_tokens = flight.request.card.model, len(flight.output_ids)
        self._ends.labels(model, reason).inc()
        self._duration.labels(model).observe(time.monotonic() - flight.request.started_at)
        self._prompt_length.labels(model).observe(len(flight.spec.prompt_ids))
        self._length.labels(model).observe(num_tokens)
        if num_tokens > 1:
            decode_s = flight.last_token_at - flight.first_token_at
            self._per_token.labels(model).observe(decode_s / (num_tokens - 1))

    def count_retry(self, flight: Flight, reason: str) -> None:
        self._retries.labels(flight.request.card.model, reason).inc()

    def observe_fleet(self, loads: Mapping[str, Load], workers: Sequence[Heartbeat]) -> None:
        now = time.monotonic()
        is_due = now - self._logged_at >= _LOG_EVERY_S
        for model, load in loads.items():
            own = [worker for worker in workers if worker.model == model]
            usage = load.num_used_blocks / max(sum(w.card.num_blocks for w in own if w.card), 1)
            self._workers.labels(model).set(sum(worker.state == "ready" for worker in own))
            self._running.labels(model).set(load.num_running)
            self._waiting.labels(model).set(load.num_waiting)
            self._usage.labels(model).set(usage)
            if is_due and (tally := self._tallies.pop(model, None)):
                log.info(_describe(model, tally, load, usage, now - self._logged_at))
        if is_due:
            self._logged_at = now


def _describe(model: str, tally: _Tally, load: Load, usage: float, elapsed_s: float) -> str:
    line = (
        f"{model}: {tally.num_prompt_tokens / elapsed_s:.0f} prompt and "
        f"{tally.num_generated_tokens / elapsed_s:.0f} generated tokens/s, "
        f"{load.num_running} running, {load.num_waiting} waiting, KV cache {usage:.1%} in use"
    )
    if tally.num_prompt_tokens:
        line += f", prefix cache hit rate {tally.num_cached_tokens / tally.num_prompt_tokens:.1%}"
    return line
