"""The fleet's figures, under vLLM's names where it has them, and the periodic log line."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from stanchion_gateway.dispatch.loaded_adapters import Adapters
from stanchion_gateway.dispatch.tracking import Request, SequenceState
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Heartbeat, Load, Traffic

log = logging.getLogger(__name__)

_LOG_EVERY_S = 5.0
_LABELS = ["model_name"]
_REQUEST_BUCKETS = [0.01 * 2**power for power in range(16)]
_FIRST_TOKEN_BUCKETS = [0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]
_TOKEN_BUCKETS = [0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5]
_LENGTH_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "time_to_first_token_seconds": ("From arrival to the first token", _FIRST_TOKEN_BUCKETS),
    "inter_token_latency_seconds": ("Between outputs", _TOKEN_BUCKETS),
    "request_time_per_output_token_seconds": ("Mean after the first token", _TOKEN_BUCKETS),
    "e2e_request_latency_seconds": ("From arrival to the last token", _REQUEST_BUCKETS),
    "request_queue_time_seconds": ("From arrival to a worker", _REQUEST_BUCKETS),
    "request_prefill_time_seconds": ("From a worker to the first token", _REQUEST_BUCKETS),
    "request_decode_time_seconds": ("From the first token to the last", _REQUEST_BUCKETS),
    "request_prompt_tokens": ("Prompt length", _LENGTH_BUCKETS),
    "request_generation_tokens": ("Output length", _LENGTH_BUCKETS),
}
_FAILOVER_REASONS = ("worker_lost", "scheduler_lost", "message_lost", "handed_back")


class _FormerName(Collector):
    """Repeats a metric under the name that vLLM once gave it, which dashboards still query."""

    def __init__(self, name: str, current: Collector) -> None:
        self._name = f"vllm:{name}"
        self._current = current

    def collect(self) -> Iterable[Metric]:
        for family in self._current.collect():
            former = Metric(self._name, f"The former name of {family.name}", family.type)
            for sample in family.samples:
                suffix = sample.name.removeprefix(family.name)
                former.add_sample(self._name + suffix, sample.labels, sample.value)
            yield former


class TrafficMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, [*_LABELS, *labels], registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"vllm:{name}", text, [*_LABELS, *labels], registry=registry)

        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not")
        self._generated = counter("vllm:generation_tokens", "Tokens generated")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the cache")
        self._ends = counter("vllm:request_success", "Sequences ended", "finished_reason")
        self._retries = counter("stanchion_failovers", "Sequences sent again", "reason")
        self._running = gauge("num_requests_running", "Sequences that hold blocks")
        self._waiting = gauge("num_requests_waiting", "Sequences queued at schedulers and workers")
        self._usage = gauge("kv_cache_usage_perc", "Share of blocks held by sequences, 0 to 1")
        pools, labels = "The workers' pools together; always 1", ("block_size", "num_gpu_blocks")
        self._cache_config = gauge("cache_config_info", pools, *labels)
        self._adapters = Gauge(
            "vllm:lora_requests_info",
            "The adapters that this gateway's sequences use; the time of this sample",
            ["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
            registry=registry,
        )
        self._workers = Gauge("stanchion_workers", "Workers ready", _LABELS, registry=registry)
        self.paused = Gauge(
            "stanchion_paused_requests", "Requests waiting for a slow reader", registry=registry
        )
        self._histograms = {
            name: Histogram(f"vllm:{name}", text, _LABELS, registry=registry, buckets=buckets)
            for name, (text, buckets) in _HISTOGRAMS.items()
        }
        token_gap = self._histograms["inter_token_latency_seconds"]
        registry.register(_FormerName("gpu_cache_usage_perc", self._usage))
        registry.register(_FormerName("gpu_prefix_cache_queries", self._queries))
        registry.register(_FormerName("gpu_prefix_cache_hits", self._hits))
        registry.register(_FormerName("time_per_output_token_seconds", token_gap))
        self.traffic = Traffic()
        self._models: set[str] = set()
        self._recent = defaultdict[str, Traffic](Traffic)  # by model, since the last log line
        # Labelling a metric costs more than counting in it.
        self._labelled = cache(lambda metric, *labels: metric.labels(*labels))
        self._logged_at = time.monotonic()

    def count_placement(self, sequence: SequenceState) -> None:
        if not sequence.placed_at and not sequence.request.is_warm_up:
            sequence.placed_at = time.monotonic()
            waited_s = sequence.placed_at - sequence.request.started_at
            self._observe(sequence.request.card.model, "request_queue_time_seconds", waited_s)

    def count_output(self, sequence: SequenceState, num_tokens: int, now: float) -> None:
        if sequence.request.is_warm_up:
            return
        model = sequence.request.card.model
        self._labelled(self._generated, model).inc(num_tokens)
        self._recent[model].num_generated_tokens += num_tokens
        self.traffic.num_generated_tokens += num_tokens
        if sequence.output_ids:
            self._observe(model, "inter_token_latency_seconds", now - sequence.last_token_at)
        else:
            num_prompt, num_cached = len(sequence.spec.prompt_ids), sequence.num_cached_tokens or 0
            for traffic in (self._recent[model], self.traffic):
                traffic.num_prompt_tokens += num_prompt
                traffic.num_cached_tokens += num_cached
            self._labelled(self._prompt_tokens, model).inc(num_prompt)
            self._labelled(self._queries, model).inc(num_prompt)
            self._labelled(self._hits, model).inc(num_cached)
            waited_s, prefill_s = now - sequence.request.started_at, now - sequence.placed_at
            self._observe(model, "time_to_first_token_seconds", waited_s)
            self._observe(model, "request_prefill_time_seconds", max(prefill_s, 0))
            sequence.first_token_at = now
        sequence.last_token_at = now

    def count_end(self, sequence: SequenceState, reason: str) -> None:
        if sequence.request.is_warm_up:
            return
        model, num_tokens = sequence.request.card.model, len(sequence.output_ids)
        self._labelled(self._ends, model, reason).inc()
        elapsed_s = time.monotonic() - sequence.request.started_at
        self._observe(model, "e2e_request_latency_seconds", elapsed_s)
        self._observe(model, "request_prompt_tokens", len(sequence.spec.prompt_ids))
        self._observe(model, "request_generation_tokens", num_tokens)
        if num_tokens > 1:
            decode_s = sequence.last_token_at - sequence.first_token_at
            self._observe(model, "request_decode_time_seconds", decode_s)
            mean_s = decode_s / (num_tokens - 1)
            self._observe(model, "request_time_per_output_token_seconds", mean_s)

    def count_retry(self, sequence: SequenceState, reason: str) -> None:
        self._retries.labels(sequence.request.card.model, reason).inc()

    def observe_fleet(self, loads: Mapping[str, Load], workers: Sequence[Heartbeat]) -> None:
        now = time.monotonic()
        is_due = now - self._logged_at >= _LOG_EVERY_S
        for model in loads.keys() - self._models:
            self._start_counters(model)
        self._models |= loads.keys()
        for gauge in (self._workers, self._running, self._waiting, self._usage, self._cache_config):
            gauge.clear()  # or a model that has gone would keep its last values
        for model, load in loads.items():
            own = [worker for worker in workers if worker.model == model]
            cards = [worker.card for worker in own if worker.card]
            usage = load.num_used_blocks / max(sum(card.num_blocks for card in cards), 1)
            if cards:
                block_size = min(card.block_size for card in cards)
                num_blocks = sum(card.pool_tokens for card in cards) // block_size
                self._cache_config.labels(model, block_size, num_blocks).set(1)
            self._workers.labels(model).set(sum(worker.state == "ready" for worker in own))
            self._running.labels(model).set(load.num_running)
            self._waiting.labels(model).set(load.num_waiting)
            self._usage.labels(model).set(usage)
            if is_due and (tally := self._recent.pop(model, None)):
                _log_traffic(model, tally, load, usage, now - self._logged_at)
        if is_due:
            self._logged_at = now

    def observe_adapters(
        self, adapters: Adapters, cards: Sequence[Card], requests: Iterable[Request]
    ) -> None:
        self._adapters.clear()
        if not (max_loras := max((card.max_loras for card in cards), default=0)):
            return
        sequences = (each for request in requests for each in request.sequences.values())
        uses = {(s.spec.adapter, bool(s.output_ids)) for s in sequences if s.spec.adapter}
        running, waiting = (
            ",".join(n for n, each in sorted(adapters.items()) if (each.adapter, has_begun) in uses)
            for has_begun in (True, False)
        )
        self._adapters.labels(max_loras, running, waiting).set_to_current_time()

    def _observe(self, model: str, histogram: str, value: float) -> None:
        self._labelled(self._histograms[histogram], model).observe(value)

    def _start_counters(self, model: str) -> None:
        """Prometheus sees no increase in a series that first appears above zero."""
        for counter in (self._prompt_tokens, self._generated, self._queries, self._hits):
            counter.labels(model)
        for reason in _FAILOVER_REASONS:
            self._retries.labels(model, reason)


def _log_traffic(model: str, tally: Traffic, load: Load, usage: float, elapsed_s: float) -> None:
    fields = {
        "model": model,
        "prompt_tokens_per_s": round(tally.num_prompt_tokens / elapsed_s),
        "generated_tokens_per_s": round(tally.num_generated_tokens / elapsed_s),
        "running": load.num_running,
        "waiting": load.num_waiting,
        "kv_cache_usage": round(usage, 4),
    }
    line = (
        "{model}: {prompt_tokens_per_s} prompt and {generated_tokens_per_s} generated tokens/s, "
        "{running} running, {waiting} waiting, KV cache {kv_cache_usage:.1%} in use"
    )
    if tally.num_prompt_tokens:
        fields["cache_hit_rate"] = round(tally.num_cached_tokens / tally.num_prompt_tokens, 4)
        line += ", prefix cache hit rate {cache_hit_rate:.1%}"
    log.info(line.format_map(fields), extra={"fields": fields})
