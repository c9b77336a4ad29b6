"""A group across two network namespaces that a cable joins, and nothing else.

`make test-hosts` runs this in a fresh namespace, which plays the first host.
"""

import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.checkpoints import smollm2_folder, write_llama
from tests.harness import streams
from tests.harness.servers import wait_until
from tests.harness.stack import Process, Stack
from tests.worker.backends.stepping import load
from tests.worker.ranks.answers import RANK_PROCESS, STREAMS, logprobs_from, prompt_logprobs

FIRST, SECOND = "10.99.0.1", "10.99.0.2"
PROBE_PORT = 9000
SPLITS = "--tensor-parallel-size=2", "--pipeline-parallel-size=2"
HOSTS = f"--nnodes 2 --master-addr {FIRST} --threads 1".split()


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


@pytest.fixture(scope="module", params=SPLITS)
def group(request):
    return request.param, *HOSTS


@pytest.fixture(scope="module")
def stack(tmp_path_factory, folder, group, on_second_host):
    with two_hosts(tmp_path_factory.mktemp("hosts"), folder, group, on_second_host) as stack:
        yield stack


@contextmanager
def two_hosts(logs, model, group, on_second_host, probe_port=PROBE_PORT):
    with Stack(logs, model=str(model)) as stack:
        flags = ("--node-rank", 1, "--host", SECOND, "--probe-port", probe_port)
        stack.processes.append(
            Process(logs / "second.log", "worker", model, *group, *flags, prefix=on_second_host)
        )
        wait_until(lambda: "Waiting for the first host" in stack.log, "the second host")
        assert [probe(stack, name, probe_port) for name in ("live", "ready")] == [200, 503]
        stack.serve(*group)
        yield stack


def probe(stack, name, port=PROBE_PORT):
    return stack.http.get(f"http://{SECOND}:{port}/{name}").status_code


def bytes_on_the_cable(stack, prompt, max_tokens):
    def so_far():
        cable = psutil.net_io_counters(pernic=True)["cable"]
        return cable.bytes_sent + cable.bytes_recv

    before, body = so_far(), {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    stack.http.post("/v1/completions", json=body).raise_for_status()
    return so_far() - before


def test_only_hidden_states_cross_between_stages(tmp_path_factory, on_second_host):
    """Run with `-s`, this prints the figures in docs/parallelism.md."""
    crossed = {}
    for split in SPLITS:
        group = split, *HOSTS, "--master-port", 29501, "--no-speculation"
        logs = tmp_path_factory.mktemp("bytes")
        with two_hosts(logs, smollm2_folder(), group, on_second_host, PROBE_PORT + 1) as stack:
            prompt = bytes_on_the_cable(stack, list(range(1000, 1500)), 1) / 500
            crossed[split] = prompt, bytes_on_the_cable(stack, [7], 50) / 50
        print(f"\n| {split} | {crossed[split][0]:,.0f} | {crossed[split][1]:,.0f} |")
    row_bytes = 576 * 4
    (tensor_prompt, tensor_decode), (prompt, decode) = crossed.values()
    assert row_bytes < prompt < 1.2 * row_bytes
    assert 2 * row_bytes < decode < 3 * row_bytes  # there and back, with the plan and TCP's headers
    assert min(tensor_prompt, tensor_decode) > 100 * row_bytes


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


def test_a_host_with_other_settings_is_told_which_and_exits(stack, folder, group, on_second_host):
    stack.processes[0].stop()
    log_path, flags = stack.folder / "other.log", ("--node-rank", 1, "--dtype", "float32")
    other = Process(log_path, "worker", folder, *group, *flags, prefix=on_second_host)
    stack.processes.append(other)
    assert other.popen.wait(90) == 2
    assert "--dtype 'float32' where the first host has 'auto'" in other.log
