"""Failures in flight, silence, and clients that leave."""

import openai
import pytest

from stanchion_shared.errors import Problem, RequestError, unavailable
from tests.gateway.fake_fleet import HANG, MODEL, QUIET
from tests.gateway.serving import CHAT, HELLO, parse_events, raw_post


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", "Hello"])
def test_client_that_leaves_closes_its_generation(gateway, fleet, stream, said):
    fleet.say(said, HANG)
    with raw_post(gateway.port, CHAT, {"messages": HELLO, "stream": stream}):
        assert fleet.is_hanging.wait(30)
        assert not fleet.generation.is_closed.is_set()
    assert fleet.generation.is_closed.wait(30)


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_before_admission_cancels_it(gateway, fleet, stream):
    fleet.admission = HANG
    with raw_post(gateway.port, CHAT, {"messages": HELLO, "stream": stream}):
        assert fleet.is_hanging.wait(30)
    assert fleet.admission_was_cancelled.wait(30)


def test_a_client_can_mark_its_request_as_bulk_work(gateway, fleet):
    gateway.reply(CHAT, headers={"x-stanchion-priority": "background"})
    assert fleet.is_background
    gateway.reply(CHAT)
    assert not fleet.is_background


def test_silence_is_filled_with_comments(gateway, fleet):
    fleet.say(QUIET, "Hello", QUIET)
    text = gateway.post(CHAT, stream=True).text
    assert text.count(": keep-alive\n\n") == 2
    assert parse_events(text)[0]["choices"][0]["delta"]["content"] == "Hello"
    assert text.endswith("data: [DONE]\n\n")


def test_full_queue_is_a_429_with_retry_after(gateway, fleet):
    fleet.admission = RequestError(Problem(429, "queue_full", "Full.", retry_after_s=3))
    response = gateway.post(CHAT, stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")
    assert response.json()["error"]["type"] == "rate_limit_error"


def test_failure_before_the_first_token_keeps_its_status(gateway, fleet):
    fleet.say(unavailable("No worker.", code="no_worker"))
    assert gateway.refusal(CHAT, 503, stream=True)["code"] == "no_worker"
    assert fleet.generation.is_closed.is_set()


@pytest.mark.parametrize(
    ("failure", "message"),
    [(unavailable("No worker.", code="no_worker"), "No worker"), (KeyError("bug"), "its log")],
)
def test_failure_in_mid_stream_is_raised_by_the_openai_client(gateway, fleet, failure, message):
    fleet.say("Hello", failure)
    stream = gateway.openai.chat.completions.create(model=MODEL, messages=HELLO, stream=True)
    assert next(stream).choices[0].delta.content == "Hello"
    with pytest.raises(openai.APIError, match=message):
        next(stream)
    assert fleet.generation.is_closed.wait(30)


def test_bug_is_a_500_in_openais_shape_that_reveals_nothing(gateway, fleet):
    fleet.admission = KeyError("secret")
    error = gateway.refusal(CHAT, 500, headers={"connection": "close"})
    assert error["type"] == "server_error"
    assert "secret" not in error["message"]
