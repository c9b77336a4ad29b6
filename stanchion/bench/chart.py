"""Draws a report as an SVG: a group of bars for each workload, each group on its own scale."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

import pygal

from stanchion.bench.report import Comparison, Failure, Report, Summary, format_number

# Told apart with any common colour blindness, and visible on both backgrounds.
_COLOURS = ("#2f81f7", "#e69f00", "#8b949e", "#009e73", "#cc79a7", "#d55e00")
_ROW_HEIGHT = 20
# The chart brings its own background, so it stays legible where a page's theme is not the system's.
_STYLE = pygal.style.Style(
    background="white",
    title_font_size=13,
    label_font_size=13,
    major_label_font_size=13,
    ci_colors=["black"],
    opacity=1,
)
_CSS = """inline:
text { white-space: pre }
.major { font-weight: bold }
@media (prefers-color-scheme: dark) {
  .background { fill: #0d1117 !important }
  text { fill: #f0f6fc !important }
  .ci { stroke: #f0f6fc !important }
}
"""


def draw_chart(report: Report) -> bytes:
    rows = [row for comparison in report.workloads for row in _rows(comparison)]
    labels, bars = zip(*reversed(rows), strict=True)  # pygal draws from the bottom up
    first = report.servers[0]
    chart = pygal.HorizontalBar(
        title=f"{first.model}\n"
        f"Bars are medians of {report.rounds}, lines the range. Ratios are to {first.name}.",
        x_labels=labels,
        x_labels_major=[comparison.heading for comparison in report.workloads],
        range=(0, 1),
        width=500 + 8 * max(map(len, labels)),
        height=90 + _ROW_HEIGHT * len(rows),
        explicit_size=True,
        no_data_text="",
        show_legend=False,
        show_x_labels=False,
        truncate_label=-1,
        style=_STYLE,
        css=[..., _CSS],
        value_formatter=lambda _: "",  # or the shares would show under the pointer
    )
    chart.add("", bars).add_xml_filter(_without_scripts)
    svg: bytes = chart.render()
    return svg


def _rows(comparison: Comparison) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Labels, and their bars as shares of the workload's largest score."""
    results = comparison.results
    scores = (max(result.rounds) for result in results.values() if isinstance(result, Summary))
    largest = max(scores, default=0) or 1
    yield comparison.heading, None
    for row, (server, result) in enumerate(results.items()):
        if isinstance(result, Failure):
            yield f"{server} {'failed':>14}", None
            continue
        ratio = f"{result.ratio:.2f}x" if row > 0 and result.ratio is not None else ""
        extremes = {"low": min(result.rounds) / largest, "high": max(result.rounds) / largest}
        colour = _COLOURS[row % len(_COLOURS)]
        bar = {"value": result.median / largest, "ci": extremes, "color": colour}
        yield f"{server} {format_number(result.median):>7} {ratio:>6}", bar


def _without_scripts(svg: Element) -> Element:
    """pygal adds them for its tooltips, and would fetch one from the web."""
    for parent in svg.findall(".//script/.."):
        parent[:] = [child for child in parent if child.tag != "script"]
    return svg
