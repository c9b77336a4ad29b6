"""One contract for both kinds of storage, and what is built directly on it."""

import json
import random

import pytest

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.job import BatchJob
from stanchion_gateway.batches.records import Batch, File, now
from stanchion_gateway.batches.result_log import ResultLog
from stanchion_gateway.batches.results import Result
from stanchion_gateway.batches.runner import BatchRunner
from stanchion_gateway.protocols.adapter import Reply
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.base import ABSENT, ConflictError
from stanchion_gateway.storage.blobs import read_blob, write_blob
from stanchion_gateway.storage.folder import FolderStorage
from stanchion_gateway.storage.jetstream import JetStreamStorage
from stanchion_shared.bus.nats import NatsBus
from stanchion_shared.errors import RequestError
from tests.gateway.batches.batch_files import URL, custom_ids, parse, request_lines
from tests.harness.servers import Nats, eventually


@pytest.fixture(params=["folder", "jetstream"])
async def storage(request, tmp_path):
    if request.param == "folder":
        storage = FolderStorage(tmp_path / "data")
        yield storage
        await storage.close()
        return
    with Nats("--jetstream", "--store_dir", tmp_path) as nats:
        bus = NatsBus(nats.url)
        await eventually(lambda: bus.is_connected)
        yield JetStreamStorage(bus)
        await bus.close()


async def pieces(*values):
    for value in values:
        yield value


async def join(chunks):
    return b"".join([chunk async for chunk in chunks])


async def store_file(archive, content, ttl_s):
    file = File(id=File.new_id(), tenant="", expires_at=now() + ttl_s)
    async with archive.receiving(file, pieces(content)):
        return file


async def test_a_write_at_a_stale_revision_is_refused(storage):
    assert (await storage.get("a.b"), await storage.keys("a")) == (None, [])
    await storage.put("a.b", b"1", revision=ABSENT)
    first = await storage.get("a.b")
    await storage.put("a.b", b"2", revision=first.revision)
    for revision in (ABSENT, first.revision):
        with pytest.raises(ConflictError):
            await storage.put("a.b", b"3", revision=revision)
    assert (await storage.get("a.b")).value == b"2"


async def test_a_large_blob_comes_back_and_is_deleted_alone(storage):
    content = random.Random(0).randbytes(2**20 + 5)
    size = await write_blob(storage, "a.b", pieces(content[:7], content[7:]))
    await storage.put("a.bc.0", b"neighbour")
    assert await join(read_blob(storage, "a.b", size)) == content
    await storage.delete_under("a.b")
    assert await storage.keys("a") == ["a.bc.0"]


async def test_of_two_runners_only_one_can_commit_a_line(storage):
    logs = [await ResultLog.open(storage, "batch") for _ in range(2)]
    for log, text in zip(logs, [b"first\n", b"second\n"], strict=True):
        log.add(Result(1, text, has_failed=False))
    await logs[0].commit()
    with pytest.raises(ConflictError):
        await logs[1].commit()
    [blob] = (await ResultLog.open(storage, "batch")).blobs(failed=False)
    assert await join(read_blob(storage, *blob)) == b"first\n"


async def test_a_runner_that_wakes_late_cannot_hide_published_results(storage):
    archive = Archive(storage, 2**30)
    file = await store_file(archive, b"results", ttl_s=3600)
    again = File(id=file.id, tenant="", expires_at=file.expires_at)
    await archive.publish(again, [("work.cleared", 7)])
    assert await join(archive.read_content(await archive.visible_file("", file.id))) == b"results"


async def test_lines_without_a_model_wait_for_the_one_that_accepted_them(tmp_path, caplog):
    archive, served, answered = Archive(FolderStorage(tmp_path), 2**30), ["second"], []

    async def post(_, line):
        body = json.loads(line.body)
        if (model := body.get("model") or served[0]) not in served:
            return Reply(404, "", b"{}")
        answered.append((model, body["prompt"]))
        return Reply(200, "", b"{}")

    file = await store_file(archive, request_lines(1).encode(), ttl_s=3600)
    batch = Batch(
        id=Batch.new_id(),
        tenant="",
        endpoint=URL,
        input_file_id=file.id,
        completion_window="1h",
        expires_at=now() + 3600,
        output_ttl_s=3600,
        models=["first"],
    )
    await archive.add_batch(batch)
    runner = BatchRunner(archive, post, GatewaySettings(), tenants={""})
    try:
        await eventually(lambda: answered or "waiting for a worker with first" in caplog.text)
        served.append("first")
        await eventually(lambda: answered)
    finally:
        await runner.stop()
        await archive.storage.close()
    assert answered == [("first", "Größe 0")]


async def test_a_batch_out_of_time_accounts_for_every_line_and_then_expires(storage):
    archive = Archive(storage, 2**30)
    file = await store_file(archive, request_lines(3).encode(), ttl_s=0)
    kept = await store_file(archive, b"kept", ttl_s=3600)
    batch = Batch(
        id=Batch.new_id(),
        tenant="",
        endpoint=URL,
        input_file_id=file.id,
        completion_window="1h",
        expires_at=now(),
        output_ttl_s=0,
    )
    await archive.add_batch(batch)
    await archive.expire()  # spares the input, which is in use
    await BatchJob(archive, batch, lambda _: eventually(lambda: False), GatewaySettings()).run()

    assert (await archive.batches.get("", batch.id)).status == "expired"
    content = await join(archive.read_content(await archive.files.get("", batch.error_file_id)))
    errors = {r["custom_id"]: r["error"]["code"] for r in parse(content.decode())}
    assert errors == dict.fromkeys(custom_ids(3), "batch_expired")
    await archive.expire()
    kinds = ("batch", "content", "file", "unfinished", "work")
    left = [key for kind in kinds for key in await storage.keys(kind)]
    assert left == [f"content.{kept.id}.0", f"file.open.{kept.id}"]


async def test_a_record_of_another_format_is_refused_and_kept(storage):
    archive, file_id = Archive(storage, 2**30), File.new_id()
    await storage.put(f"file.open.{file_id}", b'{"version": 2}')
    await archive.expire()
    with pytest.raises(RequestError, match="stored in format 2"):
        await archive.files.get("", file_id)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["jetstream"], indirect=True)
async def test_a_listing_goes_on_beyond_the_first_page(storage):
    keys = sorted(f"a.{number}" for number in range(100_500))
    await storage.put(keys[0], b"")
    for key in keys[1:-1]:
        await storage._bus.client.publish(f"stanchion-batches.{key}", b"")
    await storage.put(keys[-1], b"")
    assert await storage.keys("a") == keys
