"""Responses outlive the gateway that began them."""

import signal

import pytest

from tests.harness.fleet import FAKE, kill, open_fleet
from tests.harness.following import Follower, text_of
from tests.harness.servers import free_port, wait_until
from tests.harness.stack import Stack

SCHEMA = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 40}
LONG = {"input": "Hi", "seed": 1, "max_output_tokens": 100, "frequency_penalty": 0.5}


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("fleet"), stores=True) as fleet:
        fleet.ensure()
        fleet.other = fleet.await_ready(fleet.launch("gateway", port=free_port()))
        yield fleet


def first_gateway(fleet):
    if not (alive := [each for each in fleet.alive("gateway") if each is not fleet.other]):
        alive = [fleet.add("gateway")]
    fleet.wait_until_healthy()
    return alive[0]


@pytest.mark.parametrize(
    ("number", "fields"),
    [(signal.SIGKILL, {"json_schema": SCHEMA}), (signal.SIGTERM, {})],
    ids=["killed", "terminated"],
)
def test_another_gateway_finishes_a_background_response(fleet, number, fields):
    gateway = first_gateway(fleet)
    expected = fleet.http.post("/v1/responses", json=LONG | fields).json()
    num_counted = fleet.gauge(fleet.other, "stanchion_requests_total")

    follower = Follower(fleet.http, [fleet.url, fleet.other.url], **LONG | fields).read(until=6)
    gateway.signal(number)
    response = follower.result()

    assert text_of(response) == text_of(expected)
    assert response["usage"]["output_tokens"] == expected["usage"]["output_tokens"]
    assert f"Taking over {follower.id}" in fleet.other.log
    wait_until(
        lambda: fleet.gauge(fleet.other, "stanchion_requests_total") == num_counted + 1, "its count"
    )
    gateway.popen.wait()


def test_a_conversation_goes_on_at_another_gateway(fleet):
    gateway = first_gateway(fleet)
    first = fleet.client.responses.create(model=fleet.model, input="Hi", max_output_tokens=3)
    kill(gateway)
    body = {"previous_response_id": first.id, "input": "Go on.", "max_output_tokens": 3}
    usage = fleet.http.post(f"{fleet.other.url}/v1/responses", json=body).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= first.usage.input_tokens


def test_a_killed_server_finishes_its_background_response_when_it_is_back(tmp_path):
    with Stack(tmp_path, env=FAKE) as stack:
        server = stack.serve()
        follower = Follower(stack.http, [stack.url], **LONG).read(until=6)
        kill(server)
        server = stack.serve()
        expected = stack.http.post("/v1/responses", json=LONG).json()
        assert text_of(follower.result()) == text_of(expected)
        assert f"Taking over {follower.id}" in server.log
