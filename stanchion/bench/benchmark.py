"""Runs the benchmark and writes its report."""

import os
from pathlib import Path

import msgspec

from stanchion import __version__
from stanchion.bench.chart import draw_chart
from stanchion.bench.client import Client, connect, open_session
from stanchion.bench.report import Failure, Report
from stanchion.bench.settings import BenchSettings, parse_targets
from stanchion.bench.table import format_comparison, format_heading
from stanchion.bench.trace_replay import read_trace, replay
from stanchion.bench.turns import progress_bar, take_turns
from stanchion.bench.workloads import WORKLOADS, Workload
from stanchion_shared.errors import StartupError


async def run_bench(settings: BenchSettings) -> bool:
    """Returns whether every request succeeded."""
    targets = parse_targets(settings.url)
    workloads = _choose_workloads(settings)
    for path in filter(None, [settings.json_file, settings.chart_file]):
        _check_writable(path)
    async with open_session(settings) as session:
        clients = [await connect(session, target, settings.timeout) for target in targets]
        report = await _measure(workloads, clients, settings)
    results = [result for each in report.workloads for result in each.results.values()]
    return not any(isinstance(result, Failure) for result in results)


async def _measure(
    workloads: dict[str, Workload], clients: list[Client], settings: BenchSettings
) -> Report:
    servers = [client.server for client in clients]
    report = Report(
        __version__, settings.seed, settings.rounds, settings.warmup_rounds, servers, workloads=[]
    )
    print(format_heading(report), flush=True)
    num_turns = len(workloads) * len(clients) * (settings.warmup_rounds + settings.rounds)
    with progress_bar("turn", num_turns) as turns:
        for name, workload in workloads.items():
            report.workloads.append(await take_turns(name, workload, clients, settings, turns))
            with turns.external_write_mode():
                print(format_comparison(report.workloads[-1]), flush=True)
            _save(report, settings)  # now, so that an interrupted run keeps what it has finished
    return report


def _choose_workloads(settings: BenchSettings) -> dict[str, Workload]:
    chosen: dict[str, Workload] = {name: WORKLOADS[name] for name in settings.workload_names}
    if settings.trace:
        entries = read_trace(settings.trace, settings.trace_limit)
        chosen["trace"] = replay(entries, settings.trace_speed)
    return chosen


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"Cannot write {path}; name a file in a folder that you can write to")


def _save(report: Report, settings: BenchSettings) -> None:
    if settings.json_file:
        settings.json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if settings.chart_file:
        settings.chart_file.write_bytes(draw_chart(report))
