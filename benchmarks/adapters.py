"""What eight adapters cost sixteen streams, in the `batch` workload on one `stanchion serve`.

Each round sends the workload to the model itself and then to the adapters, two streams to each.
"""

import argparse
import asyncio
import contextlib
import io
import random
import statistics
import tempfile
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import aiohttp

from stanchion.bench.client import Client
from stanchion.bench.report import Server
from stanchion.bench.workloads import WORKLOADS
from tests.adapters import write_adapter
from tests.checkpoints import smollm2_folder
from tests.harness.stack import Stack

NUM_ADAPTERS = 8
TIMEOUT_S = 300


@dataclass
class InTurn:
    """A client that gives each request the next of some models."""

    client: Client
    models: cycle

    async def send(self, request):
        fields = request.fields | {"model": next(self.models)}
        return await self.client.send(replace(request, fields=fields))


async def measure(url, mixes, num_rounds):
    """The rates of each mix of models, after a round that warms the server up."""
    workload, rng, rates = WORKLOADS["batch"], random.Random(0), [[] for _ in mixes]
    async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:
        client = Client(session, Server("stanchion", url, ""), TIMEOUT_S)
        for _ in range(1 + num_rounds):
            for models, own in zip(mixes, rates, strict=True):
                done = await workload.run(InTurn(client, cycle(models)), rng)
                own.append(workload.metric.score(done))
    return [own[1:] for own in rates]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rank", type=int, default=16)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        folders = {f"adapter-{n}": Path(scratch, f"adapter-{n}") for n in range(NUM_ADAPTERS)}
        for seed, folder in enumerate(folders.values()):
            write_adapter(smollm2_folder(), folder, seed=seed, rank=options.rank)
        modules = (f"{name}={folder}" for name, folder in folders.items())
        with Stack(Path(scratch)) as stack:
            # Guesses would be accepted as often as each model repeats itself.
            stack.serve("--no-speculation", *flags, "--lora-modules", *modules)
            mixes = [stack.model], list(folders)
            plain, adapted = asyncio.run(measure(stack.url, mixes, options.rounds))
    shares = [100 * own / other for own, other in zip(adapted, plain, strict=True)]
    for name, values, unit in (
        ("the model itself", plain, " tokens a second"),
        (f"{NUM_ADAPTERS} adapters of rank {options.rank}", adapted, " tokens a second"),
        ("they keep", shares, "%"),
    ):
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"{name}: {statistics.median(values):.1f}{unit} ({spread})")


if __name__ == "__main__":
    main()
