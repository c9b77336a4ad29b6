"""What the OTEL_ variables switch on, and what a process loads without them."""

import logging
import os
import subprocess
import sys

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.telemetry.logs import TextFormatter
from stanchion_shared.telemetry.tracing import Tracer, headers_of
from tests.harness.collector import Collector
from tests.harness.monitoring import samples
from tests.harness.servers import free_port, wait_until
from tests.harness.stack import Stack

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


@pytest.fixture(autouse=True)
def _no_inherited_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


def tracer_with(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return Tracer("gateway", "id")


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        ENDPOINT | {"OTEL_SDK_DISABLED": "true"},
        ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_nothing_is_traced_unless_configured(monkeypatch, variables):
    caller = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    assert headers_of(tracer_with(monkeypatch, variables).begin_trace("POST", caller)) is None


@pytest.mark.parametrize(
    ("name", "value"), [("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), ("OTEL_TRACES_EXPORTER", "zipkin")]
)
def test_an_export_that_cannot_work_is_refused_at_start(monkeypatch, name, value):
    with pytest.raises(StartupError, match=f"{name} must be"):
        tracer_with(monkeypatch, ENDPOINT | {name: value})


def test_a_scheduler_loads_neither_the_sdk_nor_other_services():
    script = "import sys, stanchion.cli, stanchion_scheduler.service; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"opentelemetry.sdk.trace", "fastapi", "numpy", "stanchion_worker"}


def test_a_text_line_ends_with_its_request_id():
    record = logging.makeLogRecord({"msg": "Resuming", "request_id": "chatcmpl-1"})
    assert TextFormatter("gateway").format(record).endswith("gateway: Resuming [chatcmpl-1]")


def test_serve_traces_each_service_and_offers_keyless_metrics_only_on_the_probe_port(tmp_path):
    port = free_port()
    with Collector() as collector:
        # So long that only the flush at exit can deliver the spans.
        env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
        with Stack(tmp_path, env=env) as stack:
            stack.serve("--backend", "null", "--api-key", "none", "--probe-port", port)
            stack.client.completions.create(model=stack.model, prompt="Once", max_tokens=3)
            assert stack.get("/metrics").status_code == 401
            names = {s.name for s in samples(stack.get(f"http://127.0.0.1:{port}/metrics").text)}
        wait_until(lambda: len(collector.spans) == 5, "the spans")
    assert {"stanchion_worker_sequences", "stanchion_grammar_compiling"} <= names
    assert {(span.service, span.name) for span in collector.spans} == {
        ("stanchion-gateway", f"text_completion {stack.model}"),
        ("stanchion-gateway", "attempt"),
        ("stanchion-scheduler", "queue"),
        ("stanchion-worker", "prefill"),
        ("stanchion-worker", "decode"),
    }
