"""Under `stanchion serve`, embedded and over NATS, on the fake backend."""

import os
import signal

import openai
import pytest

from tests.harness import streams
from tests.harness.fleet import FAKE
from tests.harness.plugins import fake_backend as fake
from tests.harness.servers import Nats, Redis, wait_until
from tests.harness.stack import Stack
from tests.harness.streams import PLAIN, Stream

STEP_TIMEOUT_S = fake.LONG_STEP_S + 3


@pytest.fixture(scope="module", params=["embedded", "nats"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with Nats() as nats, Redis() as redis:
        servers = (nats, redis) if request.param == "nats" else ()
        with Stack(folder, *servers, env=FAKE | {"FAKE_STATE_DIR": str(folder)}) as stack:
            stack.serve("--step-timeout", STEP_TIMEOUT_S)
            stack.expected = streams.undisturbed(stack, PLAIN)
            yield stack


@pytest.fixture
def stack(served):
    served.wait_until_healthy()
    log_start = len(served.log)
    yield served
    print(served.log[log_start:])
    served.wait_until_idle()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_only_worker_is_restarted_and_the_streams_finish(stack, number):
    [engine] = stack.processes[0].engines()
    victim = engine.parent() if stack.nats else engine
    running = streams.start_all(stack, PLAIN)
    os.kill(victim.pid, number)
    wait_until(lambda: engine.pid not in stack.engine_pids(), "the engine to go")
    assert streams.results(running) == stack.expected


@pytest.mark.parametrize(
    "token_id", [fake.SLEEP, fake.HOLD_GIL], ids=["sleeping", "holding the GIL"]
)
def test_after_an_idle_spell_a_step_far_longer_than_the_lease_completes(stack, token_id):
    engines, failovers = stack.engine_pids(), stack.metric("stanchion_failovers_total")
    stack.wait_until_idle()
    body = {"prompt": [100, token_id, 100], "max_tokens": 3, "stream": True}
    events = stack.http.post("/v1/completions", json=body).text
    assert events.startswith(":")  # a keep-alive
    assert '"finish_reason":"length"' in events
    assert (stack.engine_pids(), stack.metric("stanchion_failovers_total")) == (engines, failovers)


@pytest.mark.parametrize(
    "token_id", [fake.HANG_ONCE, fake.DEVICE_ERROR_ONCE], ids=["stuck", "device"]
)
def test_a_stuck_step_or_a_device_error_replaces_the_engine_alone(stack, token_id):
    [engine] = stack.processes[0].engines()
    worker = engine.parent()
    running = streams.start_all(stack, PLAIN)
    trigger = Stream(stack, [100, token_id], max_tokens=3)
    assert streams.results(running) == stack.expected
    assert trigger.result()[1] == {0: "length"}
    [replacement] = stack.processes[0].engines()
    assert (replacement != engine, replacement.parent()) == (True, worker)


@pytest.mark.parametrize("token_id", [fake.RAISE, fake.NAN], ids=["raises", "NaN"])
def test_a_request_that_cannot_be_computed_fails_alone(stack, token_id):
    engines, running = stack.engine_pids(), streams.start_all(stack, PLAIN)
    with pytest.raises(openai.InternalServerError):
        stack.client.completions.create(model=stack.model, prompt=[100, token_id])
    assert streams.results(running) == stack.expected
    assert stack.engine_pids() == engines


def test_a_request_that_kills_workers_is_quarantined_and_its_batch_mates_finish(stack):
    running = streams.start_all(stack, PLAIN)
    restarts = stack.log.count("starting another")
    with pytest.raises(openai.UnprocessableEntityError, match="crashed every worker"):
        stack.client.completions.create(model=stack.model, prompt=[100, fake.CRASH], n=8)
    assert streams.results(running) == stack.expected
    stack.client.completions.create(model=stack.model, prompt=[100], max_tokens=1)  # awaits a boot
    assert stack.log.count("starting another") - restarts == 4
    engines = stack.engine_pids()
    with pytest.raises(openai.UnprocessableEntityError):
        stack.client.completions.create(model=stack.model, prompt=[100, fake.CRASH], stream=True)
    assert stack.engine_pids() == engines


def test_a_request_whose_masks_grow_slow_fails_alone(stack):
    engines = stack.engine_pids()
    grammar = {"grammar": "root ::= e\ne ::= e e | e e e | e e e e | [a-z ]"}
    slow = Stream(stack, "x", max_tokens=2000, structured_outputs=grammar, logit_bias={"81": 100})
    slow.wait_for_chunks()
    assert streams.undisturbed(stack, PLAIN) == stack.expected
    with pytest.raises(openai.APIError, match="probably ambiguous"):
        slow.result()
    assert stack.engine_pids() == engines


def test_on_sigterm_the_server_finishes_its_streams(stack):
    serve, running = stack.processes[0], streams.start_all(stack, PLAIN)
    serve.signal(signal.SIGTERM)
    assert streams.results(running) == stack.expected
    assert serve.popen.wait(60) == 0
    stack.processes.clear()
    stack.serve("--step-timeout", STEP_TIMEOUT_S)
