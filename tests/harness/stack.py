"""Stanchion's own processes, started as a user would start them."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.servers import MODEL, free_port, wait_until

PLUGINS = Path(__file__).parent / "plugins"


class Process:
    """One `stanchion` command."""

    def __init__(self, log_path, *arguments, env=None, prefix=()):
        """`prefix` is a command that becomes the rest, as `ip netns exec NAME` does."""
        self.log_path = log_path
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("STANCHION_")}
        path = os.pathsep.join(filter(None, [str(PLUGINS), os.environ.get("PYTHONPATH")]))
        data_home = {"XDG_DATA_HOME": str(log_path.parent)}  # never the developer's own batches
        with log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                [*prefix, sys.executable, "-m", "stanchion", *map(str, arguments)],
                env={**inherited, "PYTHONPATH": path, **data_home, **(env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_path.read_text()

    def descendants(self, containing=""):
        found = []
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.popen.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if child.cmdline() and containing in " ".join(child.cmdline()):
                        found.append(child)
        return found

    def engines(self):
        return self.descendants("engine_process")

    def signal(self, number):
        self.popen.send_signal(number)

    def stop(self):
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGINT)
        try:
            self.popen.wait(30)
        finally:
            self.popen.kill()


class Stack:
    """A gateway's port, and the processes behind it. With `nats` and `redis`, they use those."""

    def __init__(self, folder, nats=None, redis=None, model=MODEL, env=None):
        self.folder, self.nats, self.redis, self.model = folder, nats, redis, model
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.processes = []
        self.prefix = ()
        self.env = dict(env or {})
        if nats:
            self.env |= {"STANCHION_NATS_URL": nats.url, "STANCHION_REDIS_URL": redis.url}
        self.http = httpx.Client(base_url=self.url, timeout=200, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for process in self.processes:
            process.signal(signal.SIGINT)
        for process in self.processes:
            process.stop()
        self.http.close()
        self.client.close()
        print(self.log)  # pytest shows it if the test failed

    def start(self, command, *arguments, env=None):
        log_path = self.folder / f"{len(self.processes)}-{command}.log"
        env = self.env | (env or {})
        self.processes.append(Process(log_path, command, *arguments, env=env, prefix=self.prefix))
        return self.processes[-1]

    def serve(self, *arguments):
        process = self.start("serve", self.model, "--port", self.port, *arguments)
        self.wait_until_healthy()
        return process

    def get(self, path):
        """None while nothing listens."""
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path)
        return None

    def wait_until_healthy(self):
        def is_healthy():
            assert any(process.popen.poll() is None for process in self.processes), self.log
            return (response := self.get("/health")) and response.status_code == 200

        wait_until(is_healthy, "/health", 200)

    def metric(self, name, page="/metrics", **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get(page).text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_until_idle(self):
        names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        wait_until(lambda: not any(self.metric(f"vllm:{name}") for name in names), "free blocks")

    def engine_pids(self):
        return {engine.pid for process in self.processes for engine in process.engines()}

    @property
    def log(self):
        return "".join(process.log for process in self.processes)
