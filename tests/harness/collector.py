"""An OTLP receiver on loopback."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.harness.servers import wait_until


@dataclass
class Span:
    service: str
    name: str
    trace_id: str
    id: str
    parent_id: str
    started_at: int
    ended_at: int
    has_failed: bool
    attributes: dict


class Collector:
    def __init__(self):
        self.spans, self.bodies = [], []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                collector._take(self.rfile.read(int(self.headers["content-length"])))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def trace(self, trace_id, *names):
        """Waits until the trace has these spans, and returns all that it has, in order of start."""

        def arrived():
            spans = [span for span in self.spans if span.trace_id == trace_id]
            found = [span.name for span in spans]
            return all(found.count(name) >= names.count(name) for name in names) and spans

        return sorted(wait_until(arrived, f"the spans {names}", 30), key=lambda s: s.started_at)

    def _take(self, body):
        self.bodies.append(body)
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = _plain(group.resource.attributes)["service.name"]
            self.spans += [
                Span(
                    service,
                    span.name,
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    span.status.code == span.status.STATUS_CODE_ERROR,
                    _plain(span.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]


def _plain(attributes):
    def value_of(value):
        content = getattr(value, kind := value.WhichOneof("value"))
        return list(map(value_of, content.values)) if kind == "array_value" else content

    return {attribute.key: value_of(attribute.value) for attribute in attributes}
