import asyncio
import json

import pytest

from stanchion.bench import trace_replay
from stanchion.bench.trace_replay import Entry, read_trace, reusable_share
from stanchion_shared.errors import StartupError


def line(timestamp, output_length, hash_ids):
    fields = {"timestamp": timestamp, "output_length": output_length, "hash_ids": hash_ids}
    return json.dumps(fields | {"input_length": 512 * len(hash_ids)}) + "\n"


TRACE = line(5000, 3, [0, 1]) + line(9000, 0, [7]) + line(6000, 2, [0, 1, 2])


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(TRACE)
    return path


async def test_replay_keeps_the_sharing_and_reports_it(bench, one, path):
    report = await bench(f"one={one.url}", "--trace", path, "--trace-speed", 1e6)
    (workload,) = report["workloads"]
    result = workload["results"]["one"]
    assert sorted((len(b["prompt"]), b["max_tokens"]) for b in one.bodies) == [
        (16, 1),
        (32, 3),
        (48, 2),
    ]
    assert result["cached_share"] == pytest.approx(2 / 6)
    assert result["details"] == {"reusable_share": pytest.approx(2 / 6)}


async def test_speed_divides_the_times_from_the_first_request(bench, one, path, monkeypatch):
    waits = []

    class StoppedClock:
        TaskGroup = asyncio.TaskGroup

        def perf_counter(self):
            return 0

        async def sleep(self, seconds):
            waits.append(seconds)

    monkeypatch.setattr(trace_replay, "time", StoppedClock())
    monkeypatch.setattr(trace_replay, "asyncio", StoppedClock())
    await bench(one.url, "--trace", path, "--trace-speed", 4)
    assert waits == [0, 0.25, 1]


def test_limit_takes_the_earliest_requests(path):
    assert [entry.timestamp for entry in read_trace(path, 2)] == [5000, 6000]


def test_block_is_reusable_only_after_the_same_prefix():
    assert reusable_share([Entry(0, 1, [1, 2]), Entry(0, 1, [3, 2])]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_trace_saved_on_windows_reads_the_same(path, encoding):
    expected = read_trace(path, None)
    path.write_text(TRACE + "\n", encoding=encoding, newline="\r\n")
    assert read_trace(path, None) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no requests"),
        (TRACE + '{"timestamp": 1', "line 4"),
        ('{"timestamp": 1, "output_length": 2}', "line 1.*missing.*hash_ids"),
        (line(0, -1, [1]), "line 1.*>= 0.*output_length"),
        (line(0, 1, []), "line 1.*length >= 1"),
    ],
)
def test_bad_trace_is_refused_with_its_line(path, text, message):
    path.write_text(text)
    with pytest.raises(StartupError, match=message):
        read_trace(path, None)


def test_missing_trace_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent\.jsonl: No such file"):
        read_trace(tmp_path / "absent.jsonl", None)
