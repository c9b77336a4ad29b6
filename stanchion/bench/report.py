"""What a round yields, and the figures that are drawn from several. Also the shape of the JSON."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from stanchion.bench.reply_reader import Reply, gaps_between


@dataclass(frozen=True)
class Round:
    replies: list[Reply]
    gaps_s: list[float]
    details: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, replies: list[Reply], **details: float) -> "Round":
        gaps_s = [gap for reply in replies for gap in gaps_between(reply.arrivals)]
        return cls(replies, gaps_s, details)

    def rate(self, count: Callable[[Reply], int]) -> float:
        start = min(reply.sent_at for reply in self.replies)
        end = max(reply.finished_at for reply in self.replies)
        return sum(map(count, self.replies)) / (end - start)


@dataclass(frozen=True)
class Metric:
    """The one number by which a workload's round is scored."""

    unit: str
    score: Callable[[Round], float]
    is_lower_better: bool = False


OUTPUT_RATE = Metric("output tokens/s", lambda r: r.rate(lambda reply: reply.num_output_tokens))
PROMPT_RATE = Metric("prompt tokens/s", lambda r: r.rate(lambda reply: reply.num_prompt_tokens))
REQUEST_RATE = Metric("prompts/s", lambda r: r.rate(lambda _: 1))
FIRST_TOKEN = Metric(
    "ms to first token",
    lambda r: 1000 * statistics.median(reply.first_token_s for reply in r.replies),
    is_lower_better=True,
)
P99_GAP = Metric("ms, p99 gap", lambda r: 1000 * p99(r.gaps_s), is_lower_better=True)
LATE_TOKEN_TIME = Metric("ms a late token", lambda r: r.details["late_ms"], is_lower_better=True)


class Percentiles(msgspec.Struct, frozen=True):
    median: float
    p99: float
    max: float


class Summary(msgspec.Struct, frozen=True, tag_field="status", tag="ok"):
    median: float
    ratio: float | None  # to the first server's median, unless that server failed
    rounds: list[float]
    output_tokens_per_s: float
    prompt_tokens_per_s: float
    first_token_ms: Percentiles | None
    gap_ms: Percentiles | None
    per_token_ms: Percentiles | None
    num_requests: int
    num_prompt_tokens: int
    num_output_tokens: int
    cached_share: float | None
    details: dict[str, float]


class Failure(msgspec.Struct, frozen=True, tag_field="status", tag="failed"):
    error: str


class Comparison(msgspec.Struct, frozen=True):
    workload: str
    unit: str
    is_lower_better: bool
    results: dict[str, Summary | Failure]  # by server

    @property
    def heading(self) -> str:
        direction = " (lower is better)" if self.is_lower_better else ""
        return f"{self.workload}: {self.unit}{direction}"


class Server(msgspec.Struct, frozen=True):
    name: str
    url: str
    model: str


class Report(msgspec.Struct, frozen=True):
    version: str
    seed: int
    rounds: int
    warmup_rounds: int
    servers: list[Server]
    workloads: list[Comparison]


def compare(
    workload: str, metric: Metric, outcomes: dict[str, list[Round] | Failure]
) -> Comparison:
    first = next(iter(outcomes.values()))
    baseline = None if isinstance(first, Failure) else _median_score(metric, first)
    results = {
        name: outcome if isinstance(outcome, Failure) else _summarise(metric, outcome, baseline)
        for name, outcome in outcomes.items()
    }
    return Comparison(workload, metric.unit, metric.is_lower_better, results)


def p99(values: list[float]) -> float:
    """By nearest rank: interpolation would shrink the one long stall in a short series."""
    return sorted(values)[math.ceil(len(values) * 99 / 100) - 1]


def format_number(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value >= 1 else 2
    return f"{value:,.{decimals}f}"


def _summarise(metric: Metric, rounds: list[Round], baseline: float | None) -> Summary:
    replies = [reply for each in rounds for reply in each.replies]
    median = _median_score(metric, rounds)
    num_prompt_tokens = sum(reply.num_prompt_tokens for reply in replies)
    # vLLM leaves the count out when it is zero, so only silence in every reply means unknown.
    cached = [reply.num_cached_tokens for reply in replies if reply.num_cached_tokens is not None]
    return Summary(
        median=median,
        ratio=median / baseline if baseline else None,
        rounds=[metric.score(each) for each in rounds],
        output_tokens_per_s=_median_score(OUTPUT_RATE, rounds),
        prompt_tokens_per_s=_median_score(PROMPT_RATE, rounds),
        first_token_ms=_percentiles(reply.first_token_s for reply in replies),
        gap_ms=_percentiles(gap for each in rounds for gap in each.gaps_s),
        per_token_ms=_percentiles(reply.per_token_s for reply in replies),
        num_requests=len(replies),
        num_prompt_tokens=num_prompt_tokens,
        num_output_tokens=sum(reply.num_output_tokens for reply in replies),
        cached_share=sum(cached) / num_prompt_tokens if cached else None,
        details={
            name: statistics.median(each.details[name] for each in rounds)
            for name in rounds[0].details
        },
    )


def _median_score(metric: Metric, rounds: list[Round]) -> float:
    return statistics.median(map(metric.score, rounds))


def _percentiles(seconds: Iterable[float | None]) -> Percentiles | None:
    values = [1000 * value for value in seconds if value is not None]
    return Percentiles(statistics.median(values), p99(values), max(values)) if values else None
