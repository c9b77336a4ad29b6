"""A report as text for a terminal."""

from tabulate import tabulate

from stanchion.bench.report import Comparison, Failure, Percentiles, Report, Summary, format_number

_COLUMNS = ("server", "median", "ratio", "first token", "gap", "per token", "cached")
_BLANK = "-"


def format_heading(report: Report) -> str:
    servers = [f"{server.name}: {server.model} at {server.url}" for server in report.servers]
    return "\n".join([*servers, f"Seed {report.seed}. Times are in ms; a pair is median / p99."])


def format_comparison(comparison: Comparison) -> str:
    rows, notes = [], []
    for server, result in comparison.results.items():
        if isinstance(result, Failure):
            rows.append([server, "failed", *[""] * (len(_COLUMNS) - 2)])
            notes.append(f"{server} failed in {result.error}")
            continue
        rows.append([server, *_cells(result)])
        if result.details:
            details = (f"{name} {format_number(value)}" for name, value in result.details.items())
            notes.append(f"{server}: {', '.join(details)}")
    table = tabulate(rows, _COLUMNS, stralign="right", colalign=["left"], disable_numparse=True)
    return "\n".join(["", comparison.heading, table, *notes])


def _cells(summary: Summary) -> list[str]:
    return [
        format_number(summary.median),
        _BLANK if summary.ratio is None else f"{summary.ratio:.2f}x",
        _pair(summary.first_token_ms),
        _pair(summary.gap_ms),
        _BLANK if summary.per_token_ms is None else format_number(summary.per_token_ms.median),
        _BLANK if summary.cached_share is None else f"{summary.cached_share:.1%}",
    ]


def _pair(times: Percentiles | None) -> str:
    return (
        _BLANK if times is None else f"{format_number(times.median)} / {format_number(times.p99)}"
    )
