"""What each key has had of each model, since the gateway started."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from stanchion_shared.wire.messages import KeyUsage

_COUNTS = {
    "requests": "Requests admitted",
    "prompt_tokens": "Prompt tokens, cached or not",
    "cached_tokens": "Prompt tokens found in the cache",
    "generated_tokens": "Tokens generated",
    "rate_limited": "Requests refused by the key's limits",
    "audio_seconds": "Seconds of audio transcribed",
}


class UsageTable:
    def __init__(self, rows: Iterable[KeyUsage] = ()) -> None:
        """Rows of one key and model, as several gateways have them, are added up."""
        self._rows: dict[tuple[str, str], KeyUsage] = {}
        for row in rows:
            total = self.row(row.key, row.model)
            for count in _COUNTS:
                setattr(total, count, getattr(total, count) + getattr(row, count))

    def row(self, key: str, model: str) -> KeyUsage:
        return self._rows.setdefault((key, model), KeyUsage(key, model))

    def rows(self) -> list[KeyUsage]:
        return [self._rows[labels] for labels in sorted(self._rows)]


def usage_page(table: UsageTable, only_key: str | None = None) -> bytes:
    """Usage is in no registry, since what a reader is shown depends on its key."""
    return generate_latest(_UsageMetrics(table, only_key))


@dataclass(frozen=True)
class _UsageMetrics(Collector):
    table: UsageTable
    only_key: str | None

    def collect(self) -> Iterator[Metric]:
        rows = [row for row in self.table.rows() if self.only_key in (None, row.key)]
        for count, text in _COUNTS.items():
            family = CounterMetricFamily(
                f"stanchion_key_{count}", text, labels=["key", "model_name"]
            )
            for row in rows:
                family.add_metric([row.key, row.model], getattr(row, count))
            yield family
