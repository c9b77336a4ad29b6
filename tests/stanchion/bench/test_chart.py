from xml.etree import ElementTree

import pytest

from stanchion.bench.chart import draw_chart
from stanchion.bench.reply_reader import Reply
from stanchion.bench.report import OUTPUT_RATE, Failure, Report, Round, Server, compare


def rounds_at(*rates):
    return [Round.of([Reply(0, [1], [], 1, 100, rate, None)]) for rate in rates]


def draw(**workloads):
    comparisons = [compare(name, OUTPUT_RATE, outcomes) for name, outcomes in workloads.items()]
    servers = [Server(name, "", "model") for name in comparisons[0].results]
    return ElementTree.fromstring(draw_chart(Report("1", 1, 1, 0, servers, comparisons)))


def bar_widths(svg):
    """From the top down."""
    bars = svg.findall(".//{*}g[@class='bar']/{*}rect")
    return [float(bar.get("width")) for bar in sorted(bars, key=lambda bar: float(bar.get("y")))]


def labels(svg):
    return {" ".join(text.split()) for text in svg.itertext()}


def test_bars_are_in_proportion_and_a_failure_has_none():
    svg = draw(single={"a": rounds_at(80), "b": rounds_at(20), "c": Failure("gone")})
    first, second = bar_widths(svg)
    assert first == pytest.approx(4 * second)
    assert {"single: output tokens/s", "a 80.0", "b 20.0 0.25x", "c failed"} <= labels(svg)


def test_each_workload_has_its_own_scale_which_ends_at_its_best_round():
    first, second = bar_widths(draw(one={"a": rounds_at(2)}, two={"a": rounds_at(1, 400, 800)}))
    assert first == pytest.approx(2 * second)


def test_a_run_in_which_everything_failed_is_drawn():
    assert "a failed" in labels(draw(single={"a": Failure("gone")}))


def test_names_stay_whole_and_stay_text():
    name = "<script>a name & more than fits in the usual margin</script>"
    svg = draw(single={name: rounds_at(80)})
    assert f"{name} 80.0" in labels(svg)
    assert not svg.findall(".//{*}script")
