"""Runs one long batch on the null backend over JetStream, killing every process on the way.

python -m soaks.long_batch [--lines 50000]
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import openai
import psutil

from tests.gateway.batches.batch_files import custom_ids, has_ended, request_lines, results, submit
from tests.harness.fleet import Fleet, kill
from tests.harness.servers import Nats, Redis

VICTIMS = ["gateway", "worker", "scheduler", "nats", "everything"]
MAX_GROWTH_MB = 30  # all that may grow is a digest and a number for each line
DEADLINE_S = 1800


def harm(fleet, victim):
    if victim in ("nats", "everything"):
        fleet.nats.stop()
    for command in ("gateway", "scheduler", "worker"):
        if victim in (command, "everything"):
            kill(*fleet.alive(command))
    if victim in ("nats", "everything"):
        fleet.nats.start()
    fleet.ensure(grammar=0)


def run(fleet, num_lines):
    client, victims, sizes_mb = fleet.client, list(VICTIMS), []
    started_at = time.monotonic()
    batch = submit(client, request_lines(num_lines, user="x" * 1000))
    while not has_ended(batch):
        assert time.monotonic() - started_at < DEADLINE_S
        time.sleep(0.25)
        with contextlib.suppress(openai.InternalServerError):  # while NATS is away
            batch = client.batches.retrieve(batch.id)
        share = batch.request_counts.completed / num_lines
        if share:
            gateway = psutil.Process(fleet.alive("gateway")[0].popen.pid)
            sizes_mb.append(gateway.memory_info().rss / 1e6)
        # All in the first half, so that one gateway lives long enough to show a leak.
        if victims and share >= (len(VICTIMS) - len(victims) + 1) / 12:
            print(f"killing {victims[0]} at {share:.0%}", flush=True)
            harm(fleet, victims.pop(0))

    print(f"{batch.status} in {time.monotonic() - started_at:.0f} s: {batch.request_counts}")
    print(f"the gateway held {sizes_mb[0]:.0f} MB at first, and {max(sizes_mb):.0f} MB at most")
    answers = results(client, batch.output_file_id)
    assert not victims
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert sorted(answer["custom_id"] for answer in answers) == custom_ids(num_lines)
    assert max(sizes_mb) - sizes_mb[0] < MAX_GROWTH_MB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=50_000)
    num_lines = parser.parse_args().lines
    env = {"STANCHION_BACKEND": "null", "STANCHION_LOG_LEVEL": "error"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Nats("--jetstream", "--store_dir", folder) as nats,
        Redis() as redis,
        Fleet(Path(folder), nats, redis, env=env) as fleet,
    ):
        run(fleet.ensure(grammar=0), num_lines)


if __name__ == "__main__":
    main()
