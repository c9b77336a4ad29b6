"""Draws a report as an SVG: a group of bars for each workload, each group on its own scale."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from stanchion.bench.report import Comparison, Failure, Figures, Report, spell

# The chart brings its own background, so it stays legible where a page's theme is not the system's.
_STYLE = """
text { font: 13px -apple-system, "Segoe UI", "Noto Sans", Helvetica, Arial, sans-serif;
       fill: #1f2328 }
.strong { font-weight: 600 }
.muted { fill: #59636e }
.page { fill: #ffffff; stroke: #d1d9e0 }
.rule { stroke: #d1d9e0 }
.range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .muted { fill: #9198a1 }
  .page { fill: #0d1117; stroke: #3d444d }
  .rule { stroke: #3d444d }
  .range { stroke: #f0f6fc }
}
"""
# Told apart with any common colour blindness, and visible on both backgrounds.
_COLOURS = ("#2f81f7", "#e69f00", "#8b949e", "#009e73", "#cc79a7", "#d55e00")

_MARGIN = 20
_TITLE_WIDTH = 140
_CHARACTER_WIDTH = 8
_BAR_WIDTH = 400
_VALUE_WIDTH = 130
_ROW_HEIGHT = 22
_BAR_HEIGHT = 16
_BASELINE = 13
_GROUP_PADDING = 12


def draw_chart(report: Report) -> bytes:
    longest_name = max(len(server.name) for server in report.servers)
    bars_x = _MARGIN + _TITLE_WIDTH + _CHARACTER_WIDTH * (longest_name + 1)
    width = bars_x + _BAR_WIDTH + _VALUE_WIDTH + _MARGIN
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    _add(svg, "title", "stanchion bench")
    _add(svg, "style", _STYLE)
    page = _add(svg, "rect", style="page", x=0.5, y=0.5, width=width - 1, rx=6)

    first = report.servers[0]
    caption = f"Bars are medians of {report.rounds}, lines the range. Ratios are to {first.name}."
    _add(svg, "text", first.model, style="strong", x=_MARGIN, y=_MARGIN + _BASELINE)
    _add(svg, "text", caption, style="muted", x=_MARGIN, y=_MARGIN + _ROW_HEIGHT + _BASELINE)
    y = _MARGIN + 2 * _ROW_HEIGHT + _GROUP_PADDING
    for comparison in report.workloads:
        _add(svg, "line", style="rule", x1=_MARGIN, x2=width - _MARGIN, y1=y + 0.5, y2=y + 0.5)
        num_rows = _draw_group(svg, comparison, bars_x, y + _GROUP_PADDING)
        y += num_rows * _ROW_HEIGHT + _BAR_HEIGHT - _ROW_HEIGHT + 2 * _GROUP_PADDING

    page.set("height", str(y - 1))
    svg.attrib.update(width=str(width), height=str(y), viewBox=f"0 0 {width} {y}")
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode").encode() + b"\n"


def _draw_group(svg: Element, comparison: Comparison, x: int, top: int) -> int:
    """Returns how many rows it took."""
    titles = [("strong", comparison.workload), ("muted", comparison.unit)]
    if comparison.is_lower_better:
        titles.append(("muted", "lower is better"))
    for row, (style, title) in enumerate(titles):
        _add(svg, "text", title, style=style, x=_MARGIN, y=top + row * _ROW_HEIGHT + _BASELINE)

    results = comparison.results
    largest = max((max(r.rounds) for r in results.values() if isinstance(r, Figures)), default=0)
    for row, (server, result) in enumerate(results.items()):
        y = top + row * _ROW_HEIGHT
        name = _add(svg, "text", server, x=x - _CHARACTER_WIDTH, y=y + _BASELINE)
        name.set("text-anchor", "end")
        if isinstance(result, Failure):
            _add(svg, "text", "failed", style="muted", x=x, y=y + _BASELINE)
        else:
            _draw_bar(svg, result, row, x, y, scale=_BAR_WIDTH / (largest or 1))
    return max(len(titles), len(results))


def _draw_bar(svg: Element, figures: Figures, row: int, x: int, y: int, scale: float) -> None:
    bar = _add(svg, "rect", x=x, y=y, width=max(1, figures.median * scale), height=_BAR_HEIGHT)
    bar.set("fill", _COLOURS[row % len(_COLOURS)])
    low, high = x + min(figures.rounds) * scale, x + max(figures.rounds) * scale
    middle = y + _BAR_HEIGHT / 2
    _add(svg, "line", style="range", x1=low, x2=high, y1=middle, y2=middle)
    label = _add(svg, "text", x=high + _CHARACTER_WIDTH, y=y + _BASELINE)
    _add(label, "tspan", spell(figures.median), style="strong")
    if row > 0 and figures.ratio is not None:
        _add(label, "tspan", f"{figures.ratio:.2f}x", style="muted", dx=4)


def _add(
    parent: Element, tag: str, text: str | None = None, *, style: str = "", **geometry: float
) -> Element:
    attributes = {name: f"{round(value, 1):g}" for name, value in geometry.items()}
    element = ElementTree.SubElement(parent, tag, attributes | ({"class": style} if style else {}))
    element.text = text
    return element
