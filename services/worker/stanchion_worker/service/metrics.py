"""One worker's figures. The gateway has the fleet's."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge

from stanchion_shared.wire.messages import Heartbeat


class WorkerMetrics:
    def __init__(self, registry: CollectorRegistry, status: Callable[[], Heartbeat]) -> None:
        labels = {"worker": status().sender, "model_name": status().model}

        def gauge(name: str, text: str, read: Callable[[Heartbeat], float]) -> None:
            family = Gauge(f"stanchion_worker_{name}", text, labels, registry=registry)
            family.labels(**labels).set_function(lambda: read(status()))

        def counter(name: str, text: str) -> Counter:
            family = Counter(f"stanchion_worker_{name}", text, labels, registry=registry)
            return family.labels(**labels)

        gauge("sequences", "Sequences held", lambda s: s.load.num_running + s.load.num_waiting)
        gauge("used_blocks", "Blocks that sequences hold", lambda s: s.load.num_used_blocks)
        gauge("step_seconds", "How long the current step has run", lambda s: s.step_s)
        gauge("preemptions", "Since the engine started", lambda s: s.load.num_preemptions)
        self.restarts = counter("engine_restarts", "Engines replaced")
        self.drafted_tokens = counter("drafted_tokens", "Guessed tokens that steps verified")
        self.accepted_tokens = counter("accepted_tokens", "Guessed tokens that were right")
