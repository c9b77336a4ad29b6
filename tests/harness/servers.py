"""Real NATS and Redis servers on loopback."""

import asyncio
import os
import shutil
import socket
import subprocess
import time

import redis

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(condition, what, timeout_s=90):
    """Returns the condition's first true value."""
    started_at = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started_at
        assert waited_s < timeout_s, f"gave up waiting for {what}"
        # Asking takes the cores from whatever is awaited, so a long wait asks less often.
        time.sleep(min(0.02 + waited_s / 20, 0.2))
    return value


def _claim_ports():
    """A range for this process alone, whatever other tests run on the machine."""
    for start in range(12000, 32000, 500):
        claim = socket.socket()  # on the range's first port, and held until the process ends
        try:
            claim.bind(("127.0.0.1", start))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        yield from range(start + 1, start + 500)


_claims = []
_ports = _claim_ports()


def free_port():
    """Below the ephemeral range, so that nothing takes it while its server is being restarted."""
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("no free port")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    prefix = ()  # a command that becomes the rest

    def __init__(self, *arguments):
        self.port = free_port()
        self.arguments = arguments
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        name, *arguments = map(str, self.command())
        program = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
        assert program, f"{name} is not installed; `make servers` installs it"
        self.process = subprocess.Popen(
            [*self.prefix, program, *arguments],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: is_listening(self.port), name)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()


class Nats(Server):
    def command(self):
        return ["nats-server", "--addr", "127.0.0.1", "--port", self.port, *self.arguments]

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"


class Redis(Server):
    def command(self):
        ports = ["--port", self.port]
        if "--tls-cert-file" in self.arguments:
            ports = ["--port", 0, "--tls-port", self.port]
        return ["redis-server", "--bind", "127.0.0.1", *ports, "--save", "", *self.arguments]

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def keys(self, pattern, **options):
        with redis.Redis("127.0.0.1", self.port, **options) as client:
            return set(client.keys(pattern))


async def eventually(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
