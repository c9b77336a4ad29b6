"""What `make chaos` does to a fleet."""

import collections
import contextlib
import signal
import time

import psutil
from redis import Redis

from tests.harness.fleet import kill
from tests.harness.servers import wait_until

COUNTS = {"worker": 2, "scheduler": 2, "grammar": 1}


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


class ImageFaults(Faults):
    def kill_image_process(self):
        for process in self._any("worker").descendants("stanchion_worker.images"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
