"""`stanchion serve --tensor-parallel-size 2`, on one host."""

import signal

import psutil
import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.settings import WorkerSettings
from tests.checkpoints import write_llama
from tests.harness import streams
from tests.harness.servers import wait_until
from tests.harness.stack import Stack
from tests.ranks.answers import RANK_PROCESS, STREAMS, as_one_rank_gives, prompt_logprobs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), with_tokenizer=True)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, folder):
    with Stack(tmp_path_factory.mktemp("group"), model=str(folder)) as stack:
        stack.serve("--tensor-parallel-size", 2, "--threads", 1, "--kv-cache-memory", "8MiB")
        yield stack


def test_two_ranks_answer_as_one_does(stack, folder):
    assert prompt_logprobs(stack) == as_one_rank_gives(folder)


def test_a_group_on_one_host_listens_only_on_loopback(stack):
    [engine], [rank] = stack.processes[0].engines(), stack.processes[0].descendants(RANK_PROCESS)
    sockets = [*engine.net_connections(), *rank.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_restarts_the_group_and_loses_no_stream(stack, number):
    expected, engines = streams.undisturbed(stack, STREAMS), stack.engine_pids()
    failovers = stack.metric("stanchion_failovers_total")
    [rank] = stack.processes[0].descendants(RANK_PROCESS)
    running = streams.start_all(stack, STREAMS)
    rank.send_signal(number)
    assert streams.results(running) == expected
    assert stack.metric("stanchion_failovers_total") > failovers
    assert stack.engine_pids().isdisjoint(engines)
    wait_until(lambda: not rank.is_running() or rank.status() == "zombie", "the rank to go")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensor_parallel_size": 3}, r"a multiple of --nnodes \(2\), got 3"),
        ({"node_rank": 2}, r"less than --nnodes \(2\), got 2"),
        ({"master_addr": ""}, "--nnodes needs --master-addr"),
        ({"workers": 2}, "--workers cannot be combined with --nnodes"),
    ],
)
def test_flags_that_describe_no_group_are_refused(fields, message):
    group = {"model": "m", "tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1"}
    with pytest.raises(StartupError, match=message):
        WorkerSettings(**group | fields)
