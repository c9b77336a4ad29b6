"""Any one message may be lost between real processes, and no token is lost or doubled."""

import itertools

import openai
import pytest

from tests.harness.fleet import FAKE, Fleet
from tests.harness.lossy_nats import LossyNats
from tests.harness.plugins import fake_backend as fake
from tests.harness.servers import Nats, Redis, wait_until
from tests.harness.streams import Stream

REQUEST = {"seed": 1, "max_tokens": 60, "ignore_eos": True, "n": 2, "presence_penalty": 1}
_fresh = itertools.count(1000)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Nats() as nats,
        Redis() as redis,
        LossyNats(nats) as lossy,
        Fleet(tmp_path_factory.mktemp("lossy"), lossy, redis, env=FAKE) as fleet,
    ):
        yield fleet.ensure()


def any_output(condition):
    return lambda message: any(condition(position=o[2], finish=o[5]) for o in message["outputs"])


def nth(number):
    counter = itertools.count(1)
    return lambda _: next(counter) == number


@pytest.mark.parametrize(
    ("kind", "condition"),
    [
        pytest.param(
            "Outputs", any_output(lambda position, finish: position == 0), id="first output"
        ),
        pytest.param(
            "Outputs", any_output(lambda position, finish: position >= 30), id="middle output"
        ),
        pytest.param("Outputs", any_output(lambda position, finish: finish), id="last output"),
        *(
            pytest.param(kind, nth(number), id=f"{kind} {number}")
            for kind, numbers in {
                "Submit": [1],
                "Queued": [1],
                "Assign": [1, 2],
                "Placed": [1, 2],
                "Holdings": [1, 2],
                "Claims": [1, 2],
                "Heartbeat": [1],
                "LoadReport": [1, 3],
            }.items()
            for number in numbers
        ),
        pytest.param("CacheEvent", lambda message: message.get("added"), id="CacheEvent"),
    ],
)
def test_a_stream_is_unchanged(fleet, kind, condition):
    prompt = [next(_fresh)] * 40
    fleet.nats.lose_one(kind, condition)
    disturbed = Stream(fleet, prompt, **REQUEST).result()
    assert fleet.nats.has_lost
    assert disturbed == Stream(fleet, prompt, **REQUEST).result()


@pytest.mark.parametrize(
    ("kind", "number"),
    [
        *itertools.product(["CompileGrammar", "CompiledGrammar"], [1, 2]),  # gateway's, worker's
        ("CheckAnswer", 1),
        ("AnswerChecked", 1),
    ],
)
def test_a_schema_is_still_enforced(fleet, kind, number):
    value = next(_fresh)
    fleet.nats.lose_one(kind, nth(number))
    answer = Stream(
        fleet, "x", max_tokens=50, structured_outputs={"json": {"const": value}}
    ).result()
    assert (fleet.nats.has_lost, answer) == (True, ({0: str(value)}, {0: "stop"}))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Failed", {"prompt": [100, fake.RAISE]}),
        ("Refused", {"prompt": "x", "structured_outputs": {"regex": "(ab["}}),
    ],
)
def test_an_error_still_arrives(fleet, kind, fields):
    fleet.nats.lose_one(kind)
    with pytest.raises(openai.APIError, match=r"could not compute|not a valid regex"):
        Stream(fleet, **fields).result()
    assert fleet.nats.has_lost


def test_a_departed_client_still_frees_its_blocks(fleet):
    fleet.nats.lose_one("Cancel")
    body = {"prompt": "x", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with fleet.http.stream("POST", "/v1/completions", json=body):
        wait_until(lambda: fleet.metric("vllm:num_requests_running"), "the sequence")
    fleet.wait_until_idle()
    assert fleet.nats.has_lost


def test_a_crashed_engines_streams_still_resume(fleet):
    expected = Stream(fleet, "x", **REQUEST).result()
    fleet.nats.lose_one("Returned")
    stream = Stream(fleet, "x", **REQUEST)
    stream.wait_for_chunks()
    fleet.alive("worker")[0].engines()[0].kill()
    assert (stream.result(), fleet.nats.has_lost) == (expected, True)


def test_the_index_is_still_rebuilt(fleet):
    fleet.nats.lose_one("SendSnapshot")
    fleet.redis.restart()
    wait_until(lambda: fleet.redis.keys("stanchion:v1:worker:*"), "the snapshot")
    assert fleet.nats.has_lost


@pytest.mark.parametrize(("kind", "number"), [("FetchAssets", 1), ("part", 1), ("part", 2)])
def test_a_new_gateway_still_learns_the_model(fleet, kind, number):
    """The tokenizer is twice the size of a NATS message, so it travels in parts."""
    fleet.alive("gateway")[0].stop()
    fleet.nats.lose_one(kind, nth(number))
    fleet.add("gateway")
    assert (Stream(fleet, "x", max_tokens=2).result()[1], fleet.nats.has_lost) == (
        {0: "length"},
        True,
    )
