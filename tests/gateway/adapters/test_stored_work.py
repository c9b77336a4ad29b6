"""Work that another gateway takes over goes on with the adapter that it began with."""

import asyncio

import pytest

from tests.gateway.batches.batch_files import URL, parse, request_lines
from tests.harness.servers import eventually

UNFINISHED = "queued", "validating", "in_progress", "finalizing"


async def replace(gateway):
    assert (await gateway.load("sql", "/other", load_inplace=True)).is_success


async def unload(gateway):
    assert (await gateway.unload("sql")).is_success


async def take_over(fleet, worker, change):
    await eventually(lambda: worker.held)
    await change(fleet.gateways[0])
    await fleet.gateways[0].stop()
    worker.held = None
    return await fleet.add_gateway()


async def ended(gateway, path):
    async with asyncio.timeout(30):
        while (found := (await gateway.get(path)).json())["status"] in UNFINISHED:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return found


@pytest.fixture
async def worker(fleet, gateway):
    worker = await fleet.add_worker()
    await gateway.load("sql", "/sql")
    worker.held = []
    return worker


@pytest.mark.parametrize("change", [replace, unload])
async def test_a_background_response_keeps_its_adapter(fleet, gateway, worker, change):
    queued = await gateway.post("/v1/responses", model="sql", input="Hi", background=True)
    successor = await take_over(fleet, worker, change)
    response = await ended(successor, f"/v1/responses/{queued.json()['id']}")
    assert (response["model"], response["output"][0]["content"][0]["text"]) == ("sql", "first")


@pytest.mark.parametrize("change", [replace, unload])
async def test_a_batch_keeps_its_adapter(fleet, gateway, worker, change):
    upload = {"files": {"file": request_lines(20, model="sql")}, "data": {"purpose": "batch"}}
    file = (await gateway.http.post("/v1/files", headers={"x-api-key": "admin"}, **upload)).json()
    created = await gateway.post("/v1/batches", input_file_id=file["id"], endpoint=URL)
    successor = await take_over(fleet, worker, change)
    batch = await ended(successor, f"/v1/batches/{created.json()['id']}")
    results = parse((await successor.get(f"/v1/files/{batch['output_file_id']}/content")).text)
    bodies = [result["response"]["body"] for result in results]
    answers = [(body["model"], body["choices"][0]["text"]) for body in bodies]
    assert answers == [("sql", "first")] * 20
    assert bodies[0]["system_fingerprint"] == "fingerprint-lora-first"
