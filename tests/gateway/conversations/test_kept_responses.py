"""Going on from a response, asking for it again and deleting it: in memory, and on disk."""

import random

import openai
import pytest

from stanchion_shared.dialects.known import HERMES
from stanchion_shared.hints import HintsError, MemoryHints
from tests.gateway.fake_fleet import MODEL
from tests.gateway.serving import HELLO, RESPONSES, serve
from tests.harness.builders import Clock

TOOLS = [{"type": "function", "name": "clock"}]
both_places = pytest.mark.parametrize("place", [{}, {"store": True}], ids=["memory", "disk"])


def noise(num_bytes):
    """A message that does not compress to under half, and that the model is not shown."""
    return [HELLO[0] | {"padding": random.Random(0).randbytes(num_bytes // 2).hex()}]


def status_of(gateway, response, **options):
    return gateway.http.get(f"{RESPONSES}/{response['id']}", **options).status_code


class AbsentRedis(MemoryHints):
    async def remember(self, *_):
        raise HintsError

    recall = remember


@both_places
def test_going_on_by_id_is_sending_the_whole_conversation(storing, place):
    storing.fleet.say("Wait.", HERMES.render([("clock", "{}")]))
    first = storing.reply(RESPONSES, tools=TOOLS, instructions="Only once.", **place)
    result = {
        "type": "function_call_output",
        "call_id": first["output"][1]["call_id"],
        "output": "1",
    }
    storing.fleet.say("Noon.")
    events = storing.chunks(RESPONSES, previous_response_id=first["id"], input=[result], **place)
    second = events[-1]["response"]
    whole = [*HELLO, *first["output"], result, *second["output"], *HELLO]
    storing.reply(RESPONSES, input=whole)
    expected = storing.last_prompt()

    third = storing.reply(RESPONSES, previous_response_id=second["id"])
    assert (storing.last_prompt(), third["previous_response_id"]) == (expected, second["id"])

    listed = storing.openai.responses.input_items.list(third["id"], order="asc", limit=2)
    references = [{"type": "item_reference", "id": item.id} for item in listed]
    storing.reply(RESPONSES, input=[*references[:-1], {"id": references[-1]["id"]}])
    assert storing.last_prompt() == expected


@both_places
def test_a_response_is_as_it_was_sent_until_it_is_deleted(storing, place):
    first = storing.reply(RESPONSES, input=noise(300_000), metadata={"a": "b"}, **place)
    second = storing.reply(RESPONSES, previous_response_id=first["id"], **place)
    assert storing.http.get(f"{RESPONSES}/{first['id']}").json() == first
    assert first["store"] is True

    storing.openai.responses.delete(first["id"])
    client = storing.openai.responses
    for call in (client.retrieve, client.delete, client.input_items.list, client.cancel):
        with pytest.raises(openai.NotFoundError, match="may have expired"):
            call(first["id"])
    assert [item.role for item in client.input_items.list(second["id"])] == [
        "user",
        "assistant",
        "user",
    ]


@both_places
def test_a_key_sees_only_its_own_on_any_gateway(tmp_path, place):
    shared = {"hints": MemoryHints(), "api_key": "mine,other"}
    mine, other = ({"headers": {"x-api-key": key}} for key in ("mine", "other"))
    with serve(tmp_path, **shared) as one, serve(tmp_path, **shared) as two:
        response = one.reply(RESPONSES, **mine, **place)
        path = f"{RESPONSES}/{response['id']}"
        by_id = {"previous_response_id": response["id"]}
        by_item = {"input": [{"id": response["output"][0]["id"]}]}

        def statuses(key):
            return {
                *(two.post(RESPONSES, **fields, **key).status_code for fields in (by_id, by_item)),
                *(two.http.get(each, **key).status_code for each in (path, f"{path}/input_items")),
                two.http.delete(path, **key).status_code,
            }

        assert (statuses(other), statuses(mine)) == ({404}, {200})
        assert status_of(one, response, **mine) == 404


def test_only_a_stored_response_reaches_the_disk_and_outlives_the_server(tmp_path):
    with serve(tmp_path) as gateway:
        recent, unkept = gateway.reply(RESPONSES), gateway.reply(RESPONSES, store=False)
        assert (unkept["store"], status_of(gateway, unkept)) == (False, 404)
        assert not list(tmp_path.iterdir())
        stored = gateway.reply(RESPONSES, previous_response_id=recent["id"], store=True)
    with serve(tmp_path) as gateway:
        gateway.reply(RESPONSES, previous_response_id=stored["id"])
        assert gateway.last_prompt().count("Hello there.") == 2
        assert status_of(gateway, recent) == 404


def test_an_id_that_has_expired_gets_a_404_that_says_so():
    with serve(hints=MemoryHints(clock := Clock()), recent_response_ttl=60) as gateway:
        response = gateway.reply(RESPONSES)
        clock.now = 59
        assert status_of(gateway, response) == 200  # which is a use of all of it
        clock.now = 118
        gateway.reply(RESPONSES, previous_response_id=response["id"])
        clock.now += 60
        error = gateway.refusal(RESPONSES, 404, previous_response_id=response["id"])
    assert (error["code"], error["param"]) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    assert "expired" in error["message"]


@pytest.mark.parametrize(
    "id_", ["resp_1", "resp_m" + "0" * 32, "a.>", "msg_" + "0" * 32 + "_0", "東"]
)
def test_an_unknown_id_is_a_404_wherever_it_stands(storing, id_):
    assert status_of(storing, {"id": id_}) == 404
    storing.refusal(RESPONSES, 404, previous_response_id=id_)
    assert storing.refusal(RESPONSES, 404, input=[*HELLO, {"id": id_}])["param"] == "input[1].id"


def test_memory_is_bounded_and_the_oldest_goes():
    with serve(max_recent_response_bytes=50_000) as gateway:
        ids = [gateway.reply(RESPONSES, input=noise(40_000))["id"] for _ in range(3)]
        statuses = [
            gateway.post(RESPONSES, previous_response_id=ids[i]).status_code for i in (0, 2)
        ]
        too_large = gateway.post(RESPONSES, input=noise(120_000))
    assert statuses == [404, 200]
    assert "--max-recent-response-bytes" in too_large.headers["x-stanchion-warning"]


def test_without_redis_the_answer_still_comes(tmp_path):
    with serve(tmp_path, hints=AbsentRedis()) as gateway:
        response = gateway.post(RESPONSES)
        assert "Redis" in response.headers["x-stanchion-warning"]
        assert gateway.chunks(RESPONSES)[-1]["response"]["store"] is False
        error = gateway.refusal(RESPONSES, 503, previous_response_id=response.json()["id"])
        assert error["code"] == "storage_unavailable"
        assert status_of(gateway, gateway.reply(RESPONSES, store=True)) == 200


def test_stored_responses_and_files_share_the_keys_quota(tmp_path):
    with serve(tmp_path, max_stored_bytes=100_000) as gateway:
        fields = {"input": noise(80_000), "store": True}
        first, _ = gateway.reply(RESPONSES, **fields), gateway.reply(RESPONSES, **fields)
        gateway.fleet.reset()
        echoed = {"input": "Hi", "metadata": noise(80_000)[0]}
        for more in ({}, {"background": True}, echoed):
            error = gateway.refusal(RESPONSES, 403, **fields | more)
            assert (error["code"], gateway.fleet.specs) == ("storage_quota_exceeded", [])
        with pytest.raises(openai.PermissionDeniedError):
            gateway.openai.files.create(file=bytes(40_000), purpose="batch")

        gateway.openai.responses.delete(first["id"])
        gateway.reply(RESPONSES, **fields)


def test_a_response_that_cannot_be_stored_is_not_called_complete(gateway):
    assert gateway.refusal(RESPONSES, 503, store=True)["code"] == "storage_unavailable"
    events = gateway.chunks(RESPONSES, store=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.failed"


def test_ids_do_not_get_around_the_limit_on_a_body():
    with serve(max_body_bytes=50_000) as gateway:
        first = gateway.reply(RESPONSES, input=noise(30_000))
        [item] = gateway.openai.responses.input_items.list(first["id"])
        for fields in (
            {"input": [{"id": item.id}] * 2},
            {"input": noise(30_000), "previous_response_id": first["id"]},
        ):
            assert gateway.refusal(RESPONSES, **fields)["code"] == "limit_exceeded"


def test_items_with_one_id_are_all_kept_and_listed(gateway):
    response = gateway.openai.responses.create(model=MODEL, input=[HELLO[0] | {"id": "same"}] * 3)
    assert (
        len({item.id for item in gateway.openai.responses.input_items.list(response.id, limit=1)})
        == 3
    )
