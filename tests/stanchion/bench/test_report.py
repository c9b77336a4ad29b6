import pytest

from stanchion.bench.reply_reader import Reply, RequestFailedError
from stanchion.bench.report import (
    OUTPUT_RATE,
    REQUEST_RATE,
    Failure,
    Percentiles,
    Round,
    compare,
    format_number,
    p99,
)
from stanchion.bench.workloads import early_and_late_token_times


def reply(arrivals, num_tokens, *, sent_at=0, cached=None, counts=()):
    return Reply(sent_at, arrivals, list(counts), arrivals[-1], 100, num_tokens, cached)


def rounds_at(*rates):
    return [Round.of([reply([0.5, 1], rate)]) for rate in rates]


def test_ratio_is_of_medians_to_the_first_server():
    outcomes = {"a": rounds_at(10, 1000, 20), "b": rounds_at(60, 50, 2)}
    a, b = compare("w", OUTPUT_RATE, outcomes).results.values()
    assert (a.median, a.ratio, a.rounds) == (20, 1, [10, 1000, 20])
    assert (b.median, b.ratio) == (50, 2.5)


def test_there_is_no_ratio_when_the_first_server_failed():
    outcomes = {"a": Failure("gone"), "b": rounds_at(60)}
    assert compare("w", OUTPUT_RATE, outcomes).results["b"].ratio is None


def test_round_runs_from_first_request_to_last_finish():
    measured = Round.of([reply([2, 3], 3, sent_at=1), reply([5, 6, 9], 5, sent_at=2, cached=50)])
    result = compare("w", REQUEST_RATE, {"a": [measured]}).results["a"]
    assert (result.median, result.output_tokens_per_s, result.prompt_tokens_per_s) == (0.25, 1, 25)
    assert result.first_token_ms == Percentiles(2000, 3000, 3000)
    assert result.gap_ms == Percentiles(1000, 3000, 3000)
    assert result.per_token_ms.median == 750
    assert result.cached_share == 0.25


def test_p99_keeps_the_one_stall_of_a_short_series():
    assert p99([1, 1, 900, 1]) == 900
    assert p99(list(range(1, 201))) == 198


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0.00"), (2.345678, "2.35"), (69.04, "69.0"), (12345.6, "12,346")]
)
def test_numbers_are_written_with_three_digits_or_more(value, text):
    assert format_number(value) == text


def test_time_per_token_follows_running_counts_when_late_events_hold_more_tokens():
    speculating = reply([0, 1, 2, 3, 4], 11, counts=[1, 2, 3, 7, 11])
    assert early_and_late_token_times(speculating, num_tokens=2) == (1, 0.25)


def test_time_per_token_spreads_tokens_evenly_without_running_counts():
    assert early_and_late_token_times(reply([0, 1, 2, 5, 8], 10), num_tokens=4) == (0.5, 1.5)


def test_time_per_token_needs_a_streamed_answer():
    with pytest.raises(RequestFailedError, match="came at once"):
        early_and_late_token_times(reply([1], 10), num_tokens=4)
