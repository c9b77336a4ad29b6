"""The four services as separate commands, which a test can harm one by one."""

import asyncio
import contextlib
import signal

import httpx

from stanchion_gateway.storage.jetstream import JetStreamStorage
from stanchion_shared.bus.nats import NatsBus
from tests.harness.servers import MODEL, Nats, Redis, eventually, free_port, wait_until
from tests.harness.stack import Stack

# The fake computes nothing, so its steps are slowed to leave time for a fault in mid-stream.
FAKE = {"STANCHION_BACKEND": "fake", "FAKE_STEP_S": "0.02"}


class Fleet(Stack):
    def add(self, command, *arguments, env=None):
        """Starts a service, and waits until it is ready."""
        return self.await_ready(self.launch(command, *arguments, env=env))

    def launch(self, command, *arguments, env=None, port=None):
        port = port or (self.port if command == "gateway" else free_port())
        flag = "--port" if command == "gateway" else "--probe-port"
        model = [self.model] if command == "worker" else []
        process = self.start(command, *model, flag, port, *arguments, env=env)
        process.command, process.url = command, f"http://127.0.0.1:{port}"
        return process

    def await_ready(self, process):
        def is_ready():
            assert process.popen.poll() is None, process.log
            return self.probe(process, "/ready") == 200

        wait_until(is_ready, f"the {process.command}", 200)
        return process

    def probe(self, process, path):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(process.url + path).status_code
        return None

    def gauge(self, process, name):
        return self.metric(name, page=process.url + "/metrics")

    def alive(self, command):
        return [p for p in self.processes if p.command == command and p.popen.poll() is None]

    def ensure(self, **counts):
        """Starts whatever is missing, so that each test finds the same fleet."""
        counts = {"gateway": 1, "scheduler": 1, "grammar": 1, "worker": 1} | counts
        for command, count in counts.items():
            for process in self.alive(command)[count:]:
                process.stop()
            for _ in range(count - len(self.alive(command))):
                self.launch(command)
        for command in counts:
            for process in self.alive(command):
                self.await_ready(process)
        self.wait_until_healthy()
        wait_until(lambda: self.metric("stanchion_workers") == counts["worker"], "the workers")
        return self

    def busiest_worker(self):
        return max(self.alive("worker"), key=lambda w: self.gauge(w, "stanchion_worker_sequences"))


def kill(process):
    process.signal(signal.SIGKILL)
    process.popen.wait()


async def make_stream_on_old_nats(nats):
    """Debian 12's NATS, 2.9, crashes if one gateway reads while another makes the stream."""
    bus = NatsBus(nats.url)
    await eventually(lambda: bus.is_connected)
    version = bus.client.connected_server_version
    if (version.major, version.minor) < (2, 10):
        storage = JetStreamStorage(bus)
        await storage.put("first", b"")
        await storage.delete("first")
    await bus.close()


@contextlib.contextmanager
def open_fleet(folder, env=FAKE, stores=False, model=MODEL):
    env = {"FAKE_STATE_DIR": str(folder), **env}
    jetstream = ("--jetstream", "--store_dir", folder) if stores else ()
    with (
        Nats(*jetstream) as nats,
        Redis() as redis,
        Fleet(folder, nats, redis, model, env) as fleet,
    ):
        if stores:
            asyncio.run(make_stream_on_old_nats(nats))
        yield fleet
