"""Background responses, in front of a fake fleet. tests/faults kills real gateways under them."""

import sqlite3
from contextlib import closing

import openai
import pytest

from stanchion_shared.dialects.known import HERMES
from stanchion_shared.errors import Problem, RequestError, bad_request, unavailable
from tests.gateway.fake_fleet import HANG, MODEL, QUIET, FakeFleet, served_model, tokens_of
from tests.gateway.serving import RESPONSES, parse_events, serve
from tests.gateway.tool_templates import OPTIONAL_THINKING
from tests.harness.servers import wait_until

TURN = "<think>Hm.</think>\n\ngrößer 🚲" + HERMES.render([("clock", '{"a": 1}'), ("clock", "{}")])
FIELDS = {"tools": [{"name": "clock"}], "top_logprobs": 4}
ENDLESS = ["Hello", *[QUIET] * 100_000, HANG]


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("stanchion_gateway.conversations.background_job.COMMIT_S", 0)
    monkeypatch.setattr("stanchion_gateway.conversations.background._RETRY_S", 0)


def fleet_saying(*steps, **card_fields):
    fleet = FakeFleet()
    fleet.served = served_model(card_fields.pop("template", OPTIONAL_THINKING), **card_fields)
    fleet.say(*steps)
    return fleet


def events_of(gateway, response, **query):
    reply = gateway.http.get(f"{RESPONSES}/{response['id']}", params={"stream": True, **query})
    assert reply.status_code == 200, reply.text
    return parse_events(reply.text)


def stored_kinds(folder):
    with closing(sqlite3.connect(folder / "batches.sqlite")) as database:
        keys = [key.split(".") for (key,) in database.execute("SELECT key FROM entries")]
    return {key[2] if key[0] == "document" else key[0] for key in keys}


def left_unfinished(folder, num_tokens, **fields):
    """By a gateway that has since stopped. Also returns its specs."""
    fleet = fleet_saying(*tokens_of(TURN)[:num_tokens], HANG)
    with serve(folder, fleet=fleet) as gateway:
        queued = gateway.reply(RESPONSES, background=True, **FIELDS | fields)
        assert fleet.is_hanging.wait(30)
    return queued, fleet.specs


def without_ids(response):
    return [item | {"id": "", "call_id": ""} for item in response["output"]]


def test_it_is_the_response_that_would_have_been_streamed_at_once(tmp_path):
    with serve(tmp_path, fleet=fleet_saying(TURN)) as gateway:
        expected = gateway.chunks(RESPONSES, **FIELDS)[-1]["response"]
        events = gateway.chunks(RESPONSES, background=True, **FIELDS)
        response = events[-1]["response"]

        assert [(event["type"], event["response"]["status"]) for event in events[:3]] == [
            ("response.created", "queued"),
            ("response.queued", "queued"),
            ("response.in_progress", "in_progress"),
        ]
        assert (without_ids(response), response["usage"]) == (
            without_ids(expected),
            expected["usage"],
        )
        wait_until(lambda: "claim" not in stored_kinds(tmp_path), "the log to be cleared away")
        assert stored_kinds(tmp_path) == {"response", "receipt", "input", "output", "events"}
        assert gateway.http.get(f"{RESPONSES}/{response['id']}").json() == response
        for last_seen in (0, 7, len(events) - 1, 10**6):
            assert events_of(gateway, response, starting_after=last_seen) == events[last_seen + 1 :]


@pytest.mark.parametrize("num_tokens", [0, 4, 14, 40, len(tokens_of(TURN))])
def test_another_gateway_goes_on_from_any_token(tmp_path, num_tokens):
    queued, specs = left_unfinished(tmp_path, num_tokens)
    # It would say something else from the start, as a worker with other rounding may.
    fleet = fleet_saying(*tokens_of("x") * num_tokens, *tokens_of(TURN)[num_tokens:])
    with serve(tmp_path, fleet=fleet) as gateway:
        events = events_of(gateway, queued)
        assert fleet.specs == specs
        fleet.say(TURN)
        expected = gateway.chunks(RESPONSES, background=True, **FIELDS)

    response = events[-1]["response"]
    assert without_ids(response) == without_ids(expected[-1]["response"])
    assert response["usage"] == expected[-1]["response"]["usage"]
    assert [event["sequence_number"] for event in events] == list(range(len(expected)))
    begun = [event["item"] for event in events if event["type"] == "response.output_item.added"]
    for first, last in zip(begun, response["output"], strict=True):
        assert (first["id"], first.get("call_id")) == (last["id"], last.get("call_id"))


def test_it_keeps_its_prompt_when_the_template_would_give_another(tmp_path):
    queued, specs = left_unfinished(tmp_path, 4)
    fleet, later = fleet_saying(TURN), {"enable_thinking": True, "eos_token": "a day later"}
    with serve(tmp_path, fleet=fleet, default_chat_template_kwargs=later) as gateway:
        events_of(gateway, queued)
    assert fleet.specs == specs


@pytest.mark.parametrize("change", [{"weights_id": "other"}, {"template": None}])
def test_it_never_goes_on_with_another_model(tmp_path, change):
    queued, _ = left_unfinished(tmp_path, 4)
    with serve(tmp_path, fleet=fleet_saying(TURN, **change)) as gateway:
        *_, error, failed = events_of(gateway, queued)
    assert (error["code"], failed["response"]["status"]) == ("model_changed", "failed")


def test_two_gateways_that_both_claim_it_write_it_once(tmp_path, monkeypatch):
    monkeypatch.setattr("stanchion_gateway.conversations.background._SWEEP_S", 0.01)
    text = "one two three " * 30
    with (
        serve(tmp_path, fleet=fleet_saying(text)) as one,
        serve(tmp_path, fleet=fleet_saying(text)) as two,
    ):
        queued = one.reply(RESPONSES, background=True)
        events = events_of(two, queued)
        assert events_of(one, queued) == events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(event.get("delta", "") for event in events) == text


def test_commits_that_were_left_behind_at_its_end_mean_nothing(tmp_path):
    """As after a stop while they were being deleted, or a write by a runner that was behind."""
    queued, _ = left_unfinished(tmp_path, 14)
    with closing(sqlite3.connect(tmp_path / "batches.sqlite")) as database:
        unfinished = database.execute("SELECT * FROM entries").fetchall()
    with serve(tmp_path, fleet=fleet_saying(TURN)) as gateway:
        events = events_of(gateway, queued)
        wait_until(lambda: "claim" not in stored_kinds(tmp_path), "the log to be cleared away")
    with closing(sqlite3.connect(tmp_path / "batches.sqlite")) as database, database:
        database.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", unfinished)

    with serve(tmp_path, fleet=fleet_saying("Something else. " * 20)) as gateway:
        assert events_of(gateway, queued) == events
        wait_until(lambda: "claim" not in stored_kinds(tmp_path), "the log to be cleared away")
        assert gateway.fleet.specs == []


def test_its_grammar_is_judged_before_it_is_accepted(storing):
    storing.fleet.dropped = ("'not' cannot be enforced.",)
    assert (
        "'not'" in storing.post(RESPONSES, background=True, **FIELDS).headers["x-stanchion-warning"]
    )
    storing.fleet.admission = bad_request("It is impossible.", code="invalid_grammar")
    assert storing.refusal(RESPONSES, background=True, **FIELDS)["param"] == "tools"


def test_cancelling_frees_the_worker_and_ends_the_stream(storing):
    storing.fleet.say(*ENDLESS)
    client = storing.openai.responses
    with client.create(model=MODEL, input="Hi", background=True, stream=True) as stream:
        id_ = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
        assert client.retrieve(id_).status == "in_progress"
        assert "wait for it" in storing.refusal(RESPONSES, previous_response_id=id_)["message"]

        cancelled = client.cancel(id_)
        assert cancelled.status == "cancelled"
        assert [event.response for event in stream] == [cancelled]
    assert client.cancel(id_) == client.retrieve(id_) == cancelled
    assert storing.fleet.generation.is_closed.wait(30)


def test_deleting_one_that_runs_leaves_nothing(storing, tmp_path):
    storing.fleet.say(*ENDLESS)
    client = storing.openai.responses
    with client.create(model=MODEL, input="Hi", background=True, stream=True) as stream:
        id_ = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
        client.delete(id_)
        with pytest.raises(openai.APIError, match="There is no response"):
            list(stream)
    assert storing.fleet.generation.is_closed.wait(30)
    wait_until(lambda: not stored_kinds(tmp_path), "an empty store")


def test_it_waits_for_a_busy_fleet_and_fails_with_a_lasting_cause(storing):
    fleet = storing.fleet
    fleet.admission = unavailable("No worker.", code="queue_timeout")
    queued = storing.reply(RESPONSES, background=True)
    wait_until(lambda: fleet.specs, "the first try")
    assert storing.openai.responses.retrieve(queued["id"]).status == "queued"

    fleet.say("Hello", RequestError(Problem(500, "sampling_failed", "The logits hold NaN.")))
    fleet.admission = None
    failed = events_of(storing, queued)[-1]["response"]
    assert (failed["status"], failed["error"]["message"]) == ("failed", "The logits hold NaN.")


def test_a_bad_request_is_refused_at_once_and_leaves_nothing(storing, tmp_path):
    error = storing.refusal(RESPONSES, background=True, input="word " * 9000)
    assert (error["code"], list(tmp_path.iterdir())) == ("context_length_exceeded", [])


def test_a_key_has_only_so_many_unfinished(storing, monkeypatch):
    monkeypatch.setattr("stanchion_gateway.conversations.requests._MAX_UNFINISHED", 1)
    storing.fleet.say(HANG)
    first = storing.reply(RESPONSES, background=True)
    assert storing.refusal(RESPONSES, 429, background=True)["code"] == "too_many_responses"
    storing.reply(f"{RESPONSES}/{first['id']}/cancel")
    storing.reply(RESPONSES, background=True)


def test_only_a_background_response_is_cancelled_or_streamed_again(storing):
    path = f"{RESPONSES}/{storing.reply(RESPONSES, store=True)['id']}"
    assert "background" in storing.refusal(f"{path}/cancel")["message"]
    assert storing.http.get(path, params={"stream": True}).status_code == 400
