"""`stanchion serve --pipeline-parallel-size`, on one host."""

import signal

import pytest

from tests.harness import streams
from tests.harness.stack import Stack
from tests.worker.backends.stepping import load
from tests.worker.ranks.answers import (
    PROMPT,
    RANK_PROCESS,
    STREAMS,
    logprobs_from,
    prompt_logprobs,
    write_w8a8_deepseek,
)
from tests.worker.ranks.threaded_group import ThreadedGroup

SMALL = "--threads", 1, "--kv-cache-memory", "8MiB"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_w8a8_deepseek(tmp_path_factory.mktemp("model"))


def assert_streams_survive_the_loss_of(rank, stack, number=signal.SIGKILL):
    expected, engines = streams.undisturbed(stack, STREAMS), stack.engine_pids()
    server, failovers = stack.processes[0], stack.metric("stanchion_failovers_total")
    others = [x for x in server.descendants(RANK_PROCESS) if x.cmdline()[-2] == str(rank)]
    [process] = others if rank else server.engines()
    running = streams.start_all(stack, STREAMS)
    process.send_signal(number)
    assert streams.results(running) == expected
    assert stack.metric("stanchion_failovers_total") > failovers
    assert stack.engine_pids().isdisjoint(engines)


def test_two_stages_compute_what_one_rank_does(folder, tmp_path):
    with Stack(tmp_path, model=str(folder)) as stack:
        stack.serve("-pp", 2, *SMALL)
        assert prompt_logprobs(stack) == pytest.approx(logprobs_from(load("cpu", folder)), abs=1e-5)


@pytest.mark.slow
def test_three_stages_keep_one_ranks_answers_and_fingerprint_through_the_loss_of_each(
    folder, tmp_path_factory
):
    def answers(stack):
        body = {"prompt": PROMPT * 8, "logprobs": 2, "seed": 1}  # in micro-batches
        reply = stack.http.post("/v1/completions", json=body).json()
        return reply["choices"], reply["system_fingerprint"], streams.undisturbed(stack, STREAMS)

    with Stack(tmp_path_factory.mktemp("one"), model=str(folder)) as stack:
        stack.serve(*SMALL)
        expected = answers(stack)
    with Stack(tmp_path_factory.mktemp("three"), model=str(folder)) as stack:
        stack.serve("-pp", 3, *SMALL)
        assert answers(stack) == expected
        for rank, number in (0, signal.SIGKILL), (1, signal.SIGSTOP), (2, signal.SIGKILL):
            assert_streams_survive_the_loss_of(rank, stack, number)


@pytest.mark.slow
def test_two_stages_of_two_ranks_with_whole_experts_survive_a_loss_in_either(folder, tmp_path):
    expected = logprobs_from(ThreadedGroup("cpu", folder, 4, num_stages=2, has_whole_experts=True))
    with Stack(tmp_path, model=str(folder)) as stack:
        stack.serve("-tp", 2, "-pp", 2, "-ep", *SMALL)
        assert prompt_logprobs(stack) == pytest.approx(expected, abs=1e-5)
        for rank in 1, 3:
            assert_streams_survive_the_loss_of(rank, stack)
