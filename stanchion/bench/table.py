"""Prints a report for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from stanchion.bench.report import Comparison, Failure, Figures, Report, Spread, spell

_HEADINGS = ("median", "ratio", "first token", "gap", "per token", "cached")
_BLANK = "-"


def print_heading(console: Console, report: Report) -> None:
    for server in report.servers:
        console.print(f"{server.name}: {server.model} at {server.url}")
    console.print(f"Seed {report.seed}. Times are in ms; a pair is median / p99.")


def print_comparison(console: Console, comparison: Comparison) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("server", overflow="fold")
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", overflow="fold")
    notes = []
    for server, result in comparison.results.items():
        if isinstance(result, Failure):
            table.add_row(server, "failed")
            notes.append(f"{server} failed in {result.error}")
            continue
        table.add_row(server, *_cells(result))
        if result.details:
            details = (f"{name} {spell(value)}" for name, value in result.details.items())
            notes.append(f"{server}: {', '.join(details)}")
    direction = " (lower is better)" if comparison.is_lower_better else ""
    console.print(f"\n{comparison.workload}: {comparison.unit}{direction}", style="bold")
    console.print(table)
    for note in notes:
        console.print(note, soft_wrap=True)


def _cells(figures: Figures) -> list[str]:
    return [
        spell(figures.median),
        _BLANK if figures.ratio is None else f"{figures.ratio:.2f}x",
        _pair(figures.first_token_ms),
        _pair(figures.gap_ms),
        _BLANK if figures.per_token_ms is None else spell(figures.per_token_ms.median),
        _BLANK if figures.cached_share is None else f"{figures.cached_share:.1%}",
    ]


def _pair(spread: Spread | None) -> str:
    return _BLANK if spread is None else f"{spell(spread.median)} / {spell(spread.p99)}"
