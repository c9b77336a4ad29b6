"""The grammar service's Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class GrammarMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.compile_seconds = Histogram(
            "stanchion_grammar_compile_seconds",
            "Wall time from a cache miss to its verdict",
            ["kind"],
            buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
            registry=registry,
        )
        self.compiling = Gauge(
            "stanchion_grammar_compiling", "Compiles running or queued", registry=registry
        )
        counter = partial(Counter, registry=registry)
        self.cache_hits = counter(
            "stanchion_grammar_cache_hits", "Questions answered without compiling", ["cache"]
        )
        self.refusals = counter(
            "stanchion_grammar_refusals", "Grammars turned down, by error code", ["code"]
        )
        self.checks = counter("stanchion_grammar_checks", "Finished answers validated", ["result"])
        for result in ("valid", "invalid"):
            self.checks.labels(result)  # or Prometheus would miss the first increase
