"""A group across two network namespaces that a cable joins, and nothing else.

`make test-hosts` runs this in a fresh namespace, which plays the first host.
"""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.checkpoints import write_llama
from tests.harness import streams
from tests.harness.servers import wait_until
from tests.harness.stack import Process, Stack
from tests.worker.backends.stepping import load
from tests.worker.ranks.answers import RANK_PROCESS, STREAMS, logprobs_from, prompt_logprobs

FIRST, SECOND = "10.99.0.1", "10.99.0.2"
PROBE_PORT = 9000
GROUP = f"--tensor-parallel-size 2 --nnodes 2 --master-addr {FIRST} --threads 1".split()


def ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


@pytest.fixture(scope="module")
def on_second_host():
    """What runs a command there."""
    if not any(name == "lo" and not s.isup for name, s in psutil.net_if_stats().items()):
        pytest.fail("this changes the network that it runs in; use `make test-hosts`")
    holder = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(
        ["unshare", "--net", *holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as second:
        second.stdout.readline()
        prefix = ("nsenter", f"--net=/proc/{second.pid}/ns/net")
        ip(f"link add cable type veth peer name cable netns {second.pid}")
        for address, there in ((FIRST, ()), (SECOND, prefix)):
            for command in (
                "link set lo up",
                f"addr add {address}/24 dev cable",
                "link set cable up",
            ):
                ip(command, there)
        yield prefix
        second.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), with_tokenizer=True)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, folder, on_second_host):
    with Stack(tmp_path_factory.mktemp("hosts"), model=str(folder)) as stack:
        flags = ("--node-rank", 1, "--host", SECOND, "--probe-port", PROBE_PORT)
        log_path = stack.folder / "second.log"
        stack.processes.append(
            Process(log_path, "worker", folder, *GROUP, *flags, prefix=on_second_host)
        )
        wait_until(lambda: "Waiting for the first host" in stack.log, "the second host")
        assert (probe(stack, "live"), probe(stack, "ready")) == (200, 503)
        stack.serve(*GROUP)
        yield stack


def probe(stack, name):
    return stack.http.get(f"http://{SECOND}:{PROBE_PORT}/{name}").status_code


def test_two_hosts_answer_as_one_rank_does(stack, folder):
    assert prompt_logprobs(stack) == pytest.approx(logprobs_from(load("cpu", folder)), abs=1e-3)
    wait_until(lambda: probe(stack, "ready") == 200, "the second host to be ready")


@pytest.mark.parametrize(
    ("host", "process", "number"),
    [
        (0, RANK_PROCESS, signal.SIGKILL),
        (0, RANK_PROCESS, signal.SIGSTOP),
        (1, "engine_process", signal.SIGKILL),
    ],
    ids=["second killed", "second frozen", "first killed"],
)
def test_a_lost_rank_loses_no_stream(stack, host, process, number):
    expected, engines = streams.undisturbed(stack, STREAMS), stack.engine_pids()
    [rank] = stack.processes[host].descendants(process)
    running = streams.start_all(stack, STREAMS)
    rank.send_signal(number)
    assert streams.results(running) == expected
    assert stack.engine_pids().isdisjoint(engines)


def test_a_pulled_cable_ends_the_group_and_the_streams_finish_once_it_is_back(
    stack, on_second_host
):
    expected, engines = streams.undisturbed(stack, STREAMS), stack.engine_pids()
    running = streams.start_all(stack, STREAMS)
    ip("link set cable down", on_second_host)
    wait_until(lambda: stack.engine_pids().isdisjoint(engines), "the group to end")
    ip("link set cable up", on_second_host)
    assert streams.results(running) == expected


def test_a_host_with_other_settings_is_told_which_and_exits(stack, folder, on_second_host):
    stack.processes[0].stop()
    log_path, flags = stack.folder / "other.log", ("--node-rank", 1, "--dtype", "float32")
    other = Process(log_path, "worker", folder, *GROUP, *flags, prefix=on_second_host)
    stack.processes.append(other)
    assert other.popen.wait(90) == 2
    assert "--dtype 'float32' where the first host has 'auto'" in other.log
