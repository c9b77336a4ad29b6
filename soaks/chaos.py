"""Seeded requests through random faults, on loopback: `make chaos`.

Every answer must equal the one from an undisturbed run, memory must stay flat, and every block
must be free at the end. Then gateways are killed too, under background responses.
"""

import argparse
import collections
import contextlib
import io
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from redis import Redis

from soaks import background_responses
from tests.harness.fleet import kill, open_fleet
from tests.harness.servers import wait_until
from tests.harness.streams import Stream

CONCURRENCY = 12
COUNTS = {"worker": 2, "scheduler": 2, "grammar": 1}
MAX_GROWTH_BYTES = 30 << 20
TIME_LIMIT_S = 1800
WORDS = ["the", "river", "city", "seven", "blue", "engine", "walks", "under", "light", "and"]


def make_request(rng):
    prefix = " ".join(random.Random(rng.randrange(6)).choices(WORDS, k=60))
    fields = {"seed": rng.randrange(10**9), "max_tokens": rng.randint(1, 40), "temperature": 0.9}
    schema = {"type": "array", "items": {"type": "integer"}, "maxItems": rng.randint(1, 9)}
    fields |= rng.choice(
        [
            {},
            {"n": 2, "top_p": 0.9},
            {"frequency_penalty": 0.5, "repetition_penalty": 1.1},
            {"stop": ["e t", "."], "min_p": 0.05},
            {"structured_outputs": {"json": schema}},
            {"structured_outputs": {"regex": "(yes|no)(, [a-z]{1,8}){3}"}},
        ]
    )
    return {"prompt": f"{prefix} {' '.join(rng.choices(WORDS, k=rng.randint(1, 12)))}", **fields}


class Faults:
    """Each method whose name starts with a verb is one fault, and mends what it must."""

    def __init__(self, fleet, rng):
        self.fleet, self.rng = fleet, rng
        self.done = collections.Counter()
        self._deck = []

    def inject_one(self):
        if not self._deck:
            verbs = ("kill_", "freeze_", "terminate_", "restart_", "flush_")
            self._deck = [name for name in dir(self) if name.startswith(verbs)]
            self.rng.shuffle(self._deck)
        name = self._deck.pop()
        getattr(self, name)()
        self.done[name] += 1
        self.fleet.ensure(**COUNTS)

    def _any(self, command):
        return self.rng.choice(self.fleet.alive(command))

    def _freeze(self, process):
        process.signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(1, 5))  # the fault's length, not a wait for something
        process.signal(signal.SIGCONT)

    def kill_worker(self):
        kill(self._any("worker"))

    def kill_engine(self):
        worker = self._any("worker")
        [engine] = worker.engines()
        engine.kill()
        wait_until(lambda: set(worker.engines()) - {engine}, "another engine")

    def freeze_worker(self):
        self._freeze(self._any("worker"))

    def terminate_worker(self):
        worker = self._any("worker")
        worker.signal(signal.SIGTERM)
        worker.popen.wait()

    def kill_scheduler(self):
        kill(self._any("scheduler"))

    def freeze_scheduler(self):
        self._freeze(self._any("scheduler"))

    def kill_grammar_service(self):
        kill(self._any("grammar"))

    def kill_compilers(self):
        for compiler in self._any("grammar").descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                compiler.kill()

    def restart_nats(self):
        self.fleet.nats.restart()

    def restart_redis(self):
        self.fleet.redis.restart()

    def flush_redis(self):
        with Redis.from_url(self.fleet.redis.url) as redis:
            redis.flushall()


def answer(fleet, request):
    try:
        return Stream(fleet, **request).result()
    except Exception as error:
        return error


def run_with_faults(fleet, requests, faults, num_faults):
    """Spreads the requests evenly over the faults. Returns the answers and the gateway's memory."""
    gateway = psutil.Process(fleet.alive("gateway")[0].popen.pid)
    futures, memory, deadline = [], [], time.monotonic() + TIME_LIMIT_S
    has_started = threading.Event()

    def start(request):
        has_started.set()
        return answer(fleet, request)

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=55)
    parser.add_argument("--background-responses", type=int, default=120)
    parser.add_argument("--gateway-faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    requests = [make_request(rng) for _ in range(options.requests)]
    folder, started_at = Path(tempfile.mkdtemp(prefix="stanchion-chaos-")), time.monotonic()
    print(f"The services' logs are in {folder}", flush=True)

    # A pool this small also evicts and preempts.
    env = {"STANCHION_THREADS": "1", "STANCHION_KV_CACHE_MEMORY": "24MiB"}
    with contextlib.redirect_stdout(io.StringIO()), open_fleet(folder, env, stores=True) as fleet:
        fleet.ensure(**COUNTS)
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            expected = list(pool.map(lambda request: answer(fleet, request), requests))
        faults = Faults(fleet, rng)
        answers, memory = run_with_faults(fleet, requests, faults, options.faults)
        fleet.wait_until_idle()
        failovers = fleet.metric("stanchion_failovers_total")
        engines = [e.memory_info().rss >> 20 for w in fleet.alive("worker") for e in w.engines()]
        counts = options.background_responses, options.gateway_faults
        report, is_intact = background_responses.run(fleet, rng, *counts)

    errors = [each for each in (*expected, *answers) if isinstance(each, Exception)]
    num_changed = sum(a != b for a, b in zip(expected, answers, strict=True))
    print(
        f"{len(requests)} requests, {options.faults} faults, {time.monotonic() - started_at:.0f} s"
    )
    print(", ".join(f"{name} x{count}" for name, count in sorted(faults.done.items())))
    print(
        f"{len(errors)} failed, {num_changed} changed, {failovers:.0f} failovers, all blocks free"
    )
    print(
        f"Gateway memory {memory[0] >> 20} MiB, then {memory[-1] >> 20} MiB; engines {engines} MiB"
    )
    for error in errors[:10]:
        print(repr(error))
    print(report)
    has_grown = memory[-1] - memory[0] > MAX_GROWTH_BYTES
    sys.exit(bool(errors or num_changed or has_grown or not is_intact))


if __name__ == "__main__":
    main()
