"""Seeded requests through random faults, on loopback: `make chaos`.

Text, adapters, images and speech each have a turn. Every answer must equal the one from an
undisturbed run, memory must stay flat, and every block must be free at the end. After the text,
gateways are killed too, under background responses.
"""

import argparse
import contextlib
import io
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from soaks import background_responses
from soaks.faults import COUNTS
from soaks.traffic import KINDS
from tests.harness.fleet import open_fleet
from tests.harness.servers import wait_until

CONCURRENCY = 12
MAX_GROWTH_BYTES = 30 << 20
TIME_LIMIT_S = 1800


def run_with_faults(fleet, answer, requests, faults, num_faults):
    """Spreads the requests evenly over the faults. Returns the answers and the gateway's memory."""
    gateway = psutil.Process(fleet.alive("gateway")[0].popen.pid)
    futures, memory, deadline = [], [], time.monotonic() + TIME_LIMIT_S
    has_started = threading.Event()

    def start(request):
        has_started.set()
        return answer(request)

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        for number in range(1, num_faults + 1):
            assert time.monotonic() < deadline, "out of time"
            generated = fleet.metric("vllm:generation_tokens_total")
            has_started.clear()
            due = requests[len(futures) : len(requests) * number // num_faults]
            futures += [pool.submit(start, request) for request in due]
            has_started.wait(200)
            wait_until(
                lambda n=generated: fleet.metric("vllm:generation_tokens_total") > n, "tokens"
            )
            faults.inject_one()
            memory.append(gateway.memory_info().rss)
    return [future.result() for future in futures], memory


def soak(kind, folder, options):
    """Prints what happened, and says whether all was well."""
    rng, traffic, started_at = random.Random(options.seed), KINDS[kind], time.monotonic()
    requests = [traffic.make_request(rng) for _ in range(options.requests or traffic.num_requests)]
    settings = {"threads": "1", **traffic.settings(folder)}
    env = {f"STANCHION_{name.upper()}": value for name, value in settings.items()}
    report, is_intact = "", True

    def answer(request):
        try:
            return traffic.send(fleet, request)
        except Exception as error:
            return error

    quietly = contextlib.redirect_stdout(io.StringIO())
    with quietly, open_fleet(folder, env, stores=True, model=traffic.model) as fleet:
        traffic.prepare(fleet.ensure(**COUNTS), folder)
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            expected = list(pool.map(answer, requests))
        faults, num_faults = traffic.faults(fleet, rng), options.faults or traffic.num_faults
        answers, memory = run_with_faults(fleet, answer, requests, faults, num_faults)
        fleet.wait_until_idle()
        failovers = fleet.metric("stanchion_failovers_total")
        engines = [e.memory_info().rss >> 20 for w in fleet.alive("worker") for e in w.engines()]
        if kind == "text":
            counts = options.background_responses, options.gateway_faults
            report, is_intact = background_responses.run(fleet, rng, *counts)

    errors = [each for each in (*expected, *answers) if isinstance(each, Exception)]
    num_changed = sum(a != b for a, b in zip(expected, answers, strict=True))
    lines = [
        f"{kind}: {len(requests)} requests, {num_faults} faults, "
        f"{time.monotonic() - started_at:.0f} s",
        ", ".join(f"{name} x{count}" for name, count in sorted(faults.done.items())),
        f"{len(errors)} failed, {num_changed} changed, {failovers:.0f} failovers, all blocks free",
        f"Gateway memory {memory[0] >> 20} MiB, then {memory[-1] >> 20} MiB; engines {engines} MiB",
        *map(repr, errors[:10]),
        report,
    ]
    print("\n".join(lines), flush=True)
    has_grown = memory[-1] - memory[0] > MAX_GROWTH_BYTES
    return is_intact and not (errors or num_changed or has_grown)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--requests", type=int, help="of each kind, in place of its own number")
    parser.add_argument("--faults", type=int, help="likewise")
    parser.add_argument("--background-responses", type=int, default=120)
    parser.add_argument("--gateway-faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="stanchion-chaos-"))
    print(f"The services' logs are in {root}", flush=True)
    verdicts = []
    for kind in options.kinds:
        (root / kind).mkdir(exist_ok=True)
        verdicts.append(soak(kind, root / kind, options))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
