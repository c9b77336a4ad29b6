"""Runs one workload on every server, a round at a time, so that drift hits all of them alike."""

import asyncio
import random
from dataclasses import replace
from typing import NoReturn

from tqdm import tqdm

from stanchion.bench.client import Client
from stanchion.bench.reply_reader import RequestFailedError
from stanchion.bench.report import Comparison, Failure, Round, compare
from stanchion.bench.settings import BenchSettings
from stanchion.bench.workloads import Workload


def progress_bar(unit: str, total: int | None = None) -> "tqdm[NoReturn]":
    """Only in a terminal, and seldom drawn: that takes time from a server on the same cores."""
    return tqdm(total=total, unit=unit, disable=None, leave=False, mininterval=1)


async def take_turns(
    name: str,
    workload: Workload,
    clients: list[Client],
    settings: BenchSettings,
    turns: "tqdm[NoReturn]",
) -> Comparison:
    """A server with one failed request gets no figures: its surviving rounds would flatter it."""
    labels = [f"warm-up {number + 1}" for number in range(settings.warmup_rounds)]
    labels += [f"round {number + 1}" for number in range(settings.rounds)]
    rounds: dict[str, list[Round]] = {client.server.name: [] for client in clients}
    failures: dict[str, Failure] = {}
    for label in labels:
        for client in clients:
            server = client.server.name
            turns.set_description(f"{name}, {label}, {server}")
            if server not in failures:
                if len(clients) > 1:
                    # A server may spin after its last answer, on cores that the next one shares.
                    await asyncio.sleep(settings.pause)
                rng = random.Random(f"{settings.seed}/{name}/{label}")
                try:
                    with progress_bar(" replies") as replies:
                        counting = replace(client, on_reply=replies.update)
                        rounds[server].append(await workload.run(counting, rng))
                except* RequestFailedError as errors:
                    failures[server] = Failure(f"{label}: {errors.exceptions[0]}")
            turns.update()
    outcomes = {
        server: failures.get(server, measured[settings.warmup_rounds :])
        for server, measured in rounds.items()
    }
    return compare(name, workload.metric, outcomes)
