import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.harness.servers import MODEL, Nats, Redis, free_port, wait_until
from tests.harness.stack import Stack


def run(*arguments, **variables):
    command = [sys.executable, "-m", "stanchion", *map(str, arguments)]
    env = os.environ | {"STANCHION_PORT": "0"} | variables
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)


def only_error(result):
    """The one line that is not the log's."""
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode == 2
    return line


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["serve"], "No model was given"),
        (["serve", "./no/such/folder"], "is not a folder"),
        (["serve", "~nobody-here/model"], "is not a folder"),
        (["serve", "not a name"], "there is no such folder or model"),
        (["serve", MODEL, "--kv-cache-memory", "900TB"], "memory"),
        (["serve", MODEL, "--backend", "abacus"], "no backend 'abacus'"),
        (["serve", MODEL, "--block-size", "0"], "--block-size: Input should be"),
        (["serve", MODEL, "--nats-url", "localhost"], "--nats-url must look like"),
        (["serve", MODEL, "--no-such-flag"], "--no-such-flag"),
        (["serve", MODEL, "--lora-modules", "a"], "NAME=PATH"),
        (["serve", MODEL, "--prompt-adapters", "a=b"], "merge the adapter"),
        (["scheduler"], "needs --nats-url"),
    ],
)
def test_a_bad_start_gives_one_clear_line(arguments, expected):
    assert expected in only_error(run(*arguments))


def test_a_model_that_cannot_be_downloaded_gives_one_clear_line():
    assert "Cannot get the model no/model" in only_error(
        run("serve", "no/model", HF_HUB_OFFLINE="1")
    )


def test_a_taken_port_gives_one_clear_line():
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert f"Port {port} on 127.0.0.1 is in use" in only_error(
            run("serve", MODEL, "--port", port)
        )


@pytest.mark.parametrize("service", ["gateway", "scheduler", "grammar", "worker"])
def test_a_service_does_not_load_the_http_client_of_the_bench(service):
    flags = "--nats-url", "http://127.0.0.1"  # refused only by the bus, once that is loaded
    log = run(service, *flags, STANCHION_MODEL="m", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "nats.aio.transport" in log
    assert "aiohttp.client" not in log


def test_a_bad_variable_is_named():
    assert "STANCHION_PORT: " in only_error(run("serve", MODEL, STANCHION_PORT="tcp://10.0.0.1:80"))


def test_it_listens_on_loopback_only_and_prints_a_line_to_try(server):
    processes = [psutil.Process(server.processes[0].popen.pid), *server.processes[0].descendants()]
    listening = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", server.port)]
    wait_until(lambda: f"curl {server.url}/v1/chat/completions" in server.log, "the curl line")


def test_serve_offers_every_services_metrics_on_its_one_port(any_server):
    roles = "requests", "scheduler_placements", "worker_sequences", "grammar_compiling"
    names = [f"# TYPE stanchion_{name}" for name in roles]
    wait_until(lambda: all(name in any_server.get("/metrics").text for name in names), str(names))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize("setup", ["embedded", "nats"])
def test_no_process_is_left_behind(tmp_path, setup, number):
    with (
        Nats() as nats,
        Redis() as redis,
        Stack(tmp_path, *[nats, redis] * (setup == "nats")) as stack,
    ):
        serve = stack.serve("--backend", "null", "--workers", 2)
        children = wait_until(
            lambda: (
                len(serve.engines()) == 2
                and serve.descendants("stanchion_grammar")
                and serve.descendants()
            ),
            "engines and a compiler",
        )
        os.killpg(serve.popen.pid, number)
        assert serve.popen.wait(30) == (0 if number == signal.SIGINT else -signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, children)), "the children to end", 30)
        assert "Traceback" not in stack.log
