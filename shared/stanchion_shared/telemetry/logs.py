"""Log output: lines for a person, or JSON for a collector."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from opentelemetry import trace

from stanchion_shared.settings import ServiceSettings

# Set by the task that serves a request. Elsewhere, pass `extra={"request_id": ...}`.
current_request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure_logging(settings: ServiceSettings, process_name: str) -> None:
    handler = logging.StreamHandler()
    formatter = JsonFormatter if settings.log_format == "json" else TextFormatter
    handler.setFormatter(formatter(process_name))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(settings.log_format == "json")
    # Libraries stay at warnings: their debug lines can quote requests and credentials.
    for suffix in ("", "_shared", "_gateway", "_scheduler", "_worker", "_grammar"):
        logging.getLogger(f"stanchion{suffix}").setLevel(settings.log_level.upper())


class TextFormatter(logging.Formatter):
    def __init__(self, process_name: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)-7s {process_name}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line, request_id = super().formatMessage(record), _request_id(record)
        return f"{line} [{request_id}]" if request_id else line


class JsonFormatter(logging.Formatter):
    """A record's `extra={"fields": {...}}` become keys of their own."""

    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._process_name,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if request_id := _request_id(record):
            entry["request_id"] = request_id
        if (span := trace.get_current_span().get_span_context()).is_valid:
            entry["trace_id"] = trace.format_trace_id(span.trace_id)
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _request_id(record: logging.LogRecord) -> str:
    return getattr(record, "request_id", "") or current_request_id.get()
