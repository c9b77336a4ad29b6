"""`stanchion serve --tensor-parallel-size 2`, on one host."""

import json
import signal

import jsonschema
import psutil
import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.settings import WorkerSettings
from tests.checkpoints import write_llama
from tests.e2e.test_reported_failures import MATH_SCHEMA
from tests.harness import streams
from tests.harness.servers import wait_until
from tests.harness.stack import Stack
from tests.worker.ranks.answers import (
    CLOSING_BIAS,
    END_TOKEN_IDS,
    RANK_PROCESS,
    STREAMS,
    logprobs_from,
    prompt_logprobs,
    write_w8a8_deepseek,
)
from tests.worker.ranks.threaded_group import ThreadedGroup


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_w8a8_deepseek(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def stack(tmp_path_factory, folder):
    with Stack(tmp_path_factory.mktemp("group"), model=str(folder)) as stack:
        stack.serve("--tensor-parallel-size", 2, "--threads", 1, "--kv-cache-memory", "8MiB")
        yield stack


def test_the_processes_compute_what_the_sharded_model_does(stack, folder):
    expected = logprobs_from(ThreadedGroup("cpu", folder, 2))
    assert prompt_logprobs(stack) == pytest.approx(expected, abs=1e-5)


def test_a_strict_schema_is_served_beside_streams(stack):
    running = streams.start_all(stack, STREAMS)
    [choice] = stack.client.chat.completions.create(
        model=stack.model,
        messages=[{"role": "user", "content": "How can I solve 8x + 7 = -23?"}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "math_reasoning", "strict": True, "schema": MATH_SCHEMA},
        },
        logit_bias=CLOSING_BIAS,
        seed=1,
    ).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), MATH_SCHEMA)
    assert all(set(reasons.values()) == {"length"} for _, reasons in streams.results(running))


def test_either_end_token_stops_an_answer_and_padding_is_never_drawn(stack):
    def complete(**fields):
        body = {"prompt": "hi", "max_tokens": 40, "seed": 1, **fields}
        return stack.http.post("/v1/completions", json=body).json()["choices"][0]

    for end in END_TOKEN_IDS:
        choice = complete(logit_bias={end: 100})
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    tokens = complete(ignore_eos=True, logprobs=0)["logprobs"]["tokens"]
    assert len(tokens) == 40
    assert all(tokens)  # two ids in five are padding, which has no spelling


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


def test_a_rank_that_cannot_load_stops_the_start_with_its_reason(tmp_path):
    # The second rank holds two of the KV heads, so only its block is too large for the pool.
    folder = write_llama(tmp_path / "model", num_key_value_heads=3, with_tokenizer=True)
    with Stack(tmp_path) as stack:
        flags = ("--port", stack.port, "--tensor-parallel-size", 2, "--kv-cache-memory", "6KiB")
        assert stack.start("serve", folder, *flags).popen.wait(120) == 2
        assert "Rank 1 failed: the KV pool of 6.0 KiB is smaller than one block" in stack.log


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensor_parallel_size": 3}, r"a multiple of --nnodes \(2\), got 3"),
        ({"tensor_parallel_size": 1, "pipeline_parallel_size": 3}, r"--nnodes \(2\), got 3"),
        ({"pipeline_parallel_size": 200}, "at most 256 ranks, got 400; lower --tensor.* or --pipe"),
        ({"node_rank": 2}, r"less than --nnodes \(2\), got 2"),
        ({"master_addr": ""}, "--nnodes needs --master-addr"),
        ({"workers": 2}, "--workers cannot be combined with --nnodes"),
    ],
)
def test_flags_that_describe_no_group_are_refused(fields, message):
    group = {"model": "m", "tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1"}
    with pytest.raises(StartupError, match=message):
        WorkerSettings(**group | fields)
