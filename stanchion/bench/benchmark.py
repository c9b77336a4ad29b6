"""Runs the benchmark and writes its report."""

import os
from pathlib import Path

import msgspec
from rich.console import Console

from stanchion import __version__
from stanchion.bench.chart import draw_chart
from stanchion.bench.client import Client, find_model
from stanchion.bench.progress import ProgressBar
from stanchion.bench.report import Failure, Report, Server
from stanchion.bench.settings import BenchSettings, Target, parse_targets
from stanchion.bench.table import print_comparison, print_heading
from stanchion.bench.trace_replay import read_trace, replay
from stanchion.bench.transport import Transport
from stanchion.bench.turns import take_turns
from stanchion.bench.workloads import WORKLOADS, Workload
from stanchion_shared.errors import StartupError


async def run_bench(settings: BenchSettings) -> bool:
    """Returns whether every request succeeded."""
    targets = parse_targets(settings.url)
    workloads = _choose_workloads(settings)
    for path in filter(None, [settings.json_file, settings.chart_file]):
        _check_writable(path)
    bar = ProgressBar(len(workloads) * len(targets) * (settings.warmup_rounds + settings.rounds))
    clients = [await _connect(target, settings, bar) for target in targets]

    servers = [Server(each.target.name, each.target.url, each.model) for each in clients]
    report = Report(
        __version__, settings.seed, settings.rounds, settings.warmup_rounds, servers, workloads=[]
    )
    console = Console(markup=False, highlight=False, emoji=False)
    print_heading(console, report)
    for name, workload in workloads.items():
        with bar.shown():
            report.workloads.append(await take_turns(name, workload, clients, settings, bar))
        print_comparison(console, report.workloads[-1])
        _save(report, settings)  # now, so that an interrupted run keeps what it has finished

    results = [result for each in report.workloads for result in each.results.values()]
    return not any(isinstance(result, Failure) for result in results)


async def _connect(target: Target, settings: BenchSettings, bar: ProgressBar) -> Client:
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    transport = Transport(target.url, api_key, settings.timeout)
    return Client(transport, target, await find_model(transport, target), bar.count_reply)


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
