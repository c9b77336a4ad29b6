"""Runs one workload on every server, a round at a time, so that drift hits all of them alike."""

import asyncio
import random

from stanchion.bench.client import Client
from stanchion.bench.progress import ProgressBar
from stanchion.bench.reply_reader import RequestFailedError
from stanchion.bench.report import Comparison, Failure, Round, compare
from stanchion.bench.settings import BenchSettings
from stanchion.bench.workloads import Workload


async def take_turns(
    name: str, workload: Workload, clients: list[Client], settings: BenchSettings, bar: ProgressBar
) -> Comparison:
    """A server with one failed request gets no figures: its surviving rounds would flatter it."""
    labels = [f"warm-up {number + 1}" for number in range(settings.warmup_rounds)]
    labels += [f"round {number + 1}" for number in range(settings.rounds)]
    rounds: dict[str, list[Round]] = {client.target.name: [] for client in clients}
    failures: dict[str, Failure] = {}
    for label in labels:
        for client in clients:
            server = client.target.name
            with bar.turn(f"{name}, {label}, {server}"):
                if server in failures:
                    continue
                if len(clients) > 1:
                    # A server may spin after its last answer, on cores that the next one shares.
                    await asyncio.sleep(settings.pause)
                rng = random.Random(f"{settings.seed}/{name}/{label}")
                try:
                    rounds[server].append(await workload.play(client, rng))
                except* RequestFailedError as errors:
                    failures[server] = Failure(f"{label}: {errors.exceptions[0]}")
    outcomes: dict[str, list[Round] | Failure] = {
        server: failures.get(server, played[settings.warmup_rounds :])
        for server, played in rounds.items()
    }
    return compare(name, workload.metric, outcomes)
