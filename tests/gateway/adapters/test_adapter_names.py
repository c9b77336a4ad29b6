import asyncio
import re

import pytest

from stanchion_gateway.dispatch import adapter_loading
from stanchion_gateway.storage.base import storage_unavailable
from tests.gateway.serving import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES
from tests.harness.servers import eventually

SQL = {"sql": "/sql"}


def error_of(reply):
    return reply.status_code, reply.json()["error"]["message"]


async def test_every_protocol_calls_an_adapter_by_its_name(fleet, gateway):
    await fleet.add_worker(modules=SQL)
    bodies = {
        CHAT: {"messages": HELLO},
        COMPLETIONS: {"prompt": "Hi"},
        RESPONSES: {"input": "Hi"},
        MESSAGES: {"messages": HELLO, "max_tokens": 5},
    }
    for path, body in bodies.items():
        reply = await gateway.post(path, model="sql", **body)
        assert (reply.json()["model"], '"first"' in reply.text) == ("sql", True), reply.text
    assert [await gateway.who(name) for name in ("base", None, "absent")] == ["base", "base", 404]
    usage = (await gateway.get("/admin/usage")).json()["data"]
    assert {row["model"]: row["requests"] for row in usage} == {"base": 2, "sql": 4}
    status, message = error_of(await gateway.post("/v1/embeddings", model="sql", input="Hi"))
    assert (status, "an adapter of base" in message) == (400, True)


async def test_an_adapter_is_listed_with_its_path_and_its_base(fleet, gateway):
    await fleet.add_worker(modules=SQL)
    assert await gateway.listed() == ["base", "sql"]
    listed = (await gateway.get("/v1/models/sql")).json()
    assert (listed["root"], listed["parent"], listed["max_model_len"]) == ("/sql", "base", 8192)
    assert (await gateway.get("/fleet")).json()["tasks"] == {"base": "generate", "sql": "generate"}


async def test_a_keys_list_must_name_the_adapter_and_gives_no_more(fleet, gateway):
    await fleet.add_worker(modules=SQL)
    names = "base", "sql", None
    assert [await gateway.who(name, "base-only") for name in names] == ["base", 403, "base"]
    assert [await gateway.who(name, "sql-only") for name in names] == [403, "first", 400]
    assert await gateway.listed("base-only") == ["base"]
    assert await gateway.listed("sql-only") == ["sql"]


async def test_a_request_for_an_adapter_waits_while_its_model_loads(fleet, gateway):
    worker = await fleet.add_worker("loading", modules=SQL)
    waiting = asyncio.create_task(gateway.who("sql"))
    assert await gateway.who("absent") == 404
    assert not waiting.done()
    worker.enter("ready")
    assert await waiting == "first"


async def test_a_change_holds_on_every_gateway_as_soon_as_it_is_confirmed(fleet, gateway):
    other = await fleet.add_gateway()
    await fleet.add_worker()
    loaded = await gateway.load("sql", "/sql")
    assert loaded.text == "Success: LoRA adapter 'sql' added successfully."
    assert await other.who("sql") == "first"
    assert (await other.load("sql", "/sql")).is_success  # a retry
    fleet.folders["/sql"] = "retrained"
    status, message = error_of(await other.load("sql", "/sql"))
    assert (status, "load_inplace" in message) == (400, True)
    assert (await other.load("sql", "/sql", load_inplace=True)).is_success
    assert await gateway.who("sql") == "retrained"
    assert (await gateway.unload("sql")).is_success
    assert await other.listed() == ["base"]
    assert (await other.unload("sql")).status_code == 404


async def test_changes_outlive_their_gateway_and_their_worker(fleet, gateway):
    worker = await fleet.add_worker(modules={"sql": "/sql", "gone": "/sql"})
    await gateway.load("new", "/other")
    await gateway.load("sql", "/other", load_inplace=True)
    await gateway.unload("gone")
    await gateway.stop()
    await worker.stop()
    later = await fleet.add_gateway()
    await fleet.add_worker(modules={"sql": "/sql", "gone": "/sql"})
    assert [await later.who(name) for name in ("sql", "new", "gone")] == ["second", "second", 404]


async def test_a_change_lapses_only_when_the_flag_names_another_path(fleet, gateway):
    worker = await fleet.add_worker(modules=SQL)
    await gateway.load("sql", "/other", load_inplace=True)
    fleet.folders |= {"/sql": "retrained", "/newest": "third"}
    for path, expected in {"/sql": "second", "/newest": "third"}.items():
        await worker.stop()
        worker = await fleet.add_worker(modules={"sql": path})
        assert await gateway.who("sql") == expected


async def test_loads_on_two_gateways_at_once_all_count(fleet, gateway):
    other = await fleet.add_gateway()
    await fleet.add_worker()
    loads = [(gateway, other)[number % 2].load(f"a{number}", "/sql") for number in range(8)]
    assert all(reply.is_success for reply in await asyncio.gather(*loads))
    assert len(await gateway.listed()) == len(await other.listed()) == 9


async def test_a_storage_that_was_emptied_is_told_again(fleet, gateway):
    await fleet.add_worker()
    await gateway.load("sql", "/sql")
    await fleet.storage.delete_under("adapters")
    later = await fleet.add_gateway()
    await eventually(later.service.adapters)
    assert await later.who("sql") == "first"


async def test_without_storage_only_loading_fails(fleet, gateway, monkeypatch):
    async def fail(_):
        raise storage_unavailable("NATS runs without JetStream")

    monkeypatch.setattr(fleet.storage, "get", fail)
    gateway = await fleet.add_gateway()
    await fleet.add_worker(modules=SQL)
    assert await gateway.who("sql") == "first"
    status, message = error_of(await gateway.load("new", "/other"))
    assert (status, "JetStream" in message) == (503, True)


async def test_a_request_in_progress_keeps_its_adapter_and_shows_in_the_metric(fleet, gateway):
    worker = await fleet.add_worker(modules=SQL)
    worker.held = []
    running = asyncio.create_task(gateway.who("sql"))
    labels = {"max_lora": "4", "running_lora_adapters": "", "waiting_lora_adapters": "sql"}
    registry = gateway.service.registry
    await eventually(lambda: registry.get_sample_value("vllm:lora_requests_info", labels))
    await gateway.load("sql", "/other", load_inplace=True)
    successor = await fleet.add_worker(modules=SQL)
    await worker.stop()
    assert (await running, await gateway.who("sql")) == ("first", "second")
    assert successor.num_checks == 0


async def test_the_base_must_be_named_only_among_several_that_take_adapters(fleet, gateway):
    plain = await fleet.add_worker(model="plain", takes_adapters=False)
    status, message = error_of(await gateway.load("sql", "/sql"))
    assert (status, "--enable-lora" in message, plain.num_checks) == (400, True, 0)
    await fleet.add_worker()
    assert (await gateway.load("sql", "/sql")).is_success
    await fleet.add_worker(model="large")
    assert re.search("base_model_name.* base, large", error_of(await gateway.load("x", "/sql"))[1])
    assert (await gateway.load("x", "/sql", base_model_name="large")).is_success
    assert (await gateway.load("x", "/other", load_inplace=True)).is_success
    assert (await gateway.get("/v1/models/x")).json()["parent"] == "large"


@pytest.mark.parametrize(
    ("name", "path", "complaint"),
    [
        ("sql", "/absent", "/absent is for another model"),
        ("base", "/sql", "name of a model"),
        ("", "/sql", "lora_name"),
        ("n" * 201, "/sql", "at most 200"),
        ("a\nb", "/sql", "printable"),
        ("sql", None, "lora_path"),
    ],
)
async def test_a_load_that_is_refused_says_why(fleet, gateway, name, path, complaint):
    await fleet.add_worker()
    status, message = error_of(await gateway.load(name, path))
    assert (status, complaint in message) == (400, True), message
    assert await gateway.listed() == ["base"]


async def test_only_an_admin_loads_and_only_so_many(fleet, gateway, monkeypatch):
    monkeypatch.setattr(adapter_loading, "MAX_LOADED", 1)
    await fleet.add_worker()
    name = 'é/"<b>.* >'
    assert (await gateway.load(name, "/sql", key="user")).status_code == 403
    assert (await gateway.load(name, "/sql")).is_success
    assert (await gateway.unload(name, key="user")).status_code == 403
    assert "limit" in error_of(await gateway.load("more", "/sql"))[1]
    assert (await gateway.load(name, "/other", load_inplace=True)).is_success
    assert await gateway.who(name, "user") == "second"


async def test_adapters_stay_listed_while_the_only_worker_that_had_them_is_away(fleet, gateway):
    worker = await fleet.add_worker(modules=SQL)
    await fleet.add_worker(takes_adapters=False)
    worker.enter("loading")  # its engine is being replaced
    await eventually(lambda: gateway.service.roster.get(worker.id).state == "loading")
    assert await gateway.listed() == ["base", "sql"]
    await worker.stop()
    await eventually(lambda: not gateway.service.adapters())
