"""A server whose disk fills, whose keys store too much, or which loses a key."""

import contextlib
import random

import openai
import pytest

from tests.gateway.batches.batch_files import (
    custom_ids,
    has_ended,
    request_line,
    request_lines,
    results,
    submit,
    wait_for,
)
from tests.harness.servers import Nats, Redis, wait_until
from tests.harness.small_disk import small_disk
from tests.harness.stack import Stack

NULL = {"STANCHION_BACKEND": "null", "STANCHION_API_KEY": "none,other"}
MB = 10**6


def upload(client, num_bytes):
    return client.files.create(file=random.Random(0).randbytes(num_bytes), purpose="batch")


def large_answers(count):
    """About 80 kB each."""
    return request_lines(count, max_tokens=1, n=100, echo=True, prompt="lighthouse " * 70)


def paused_by(batch):
    return batch.errors and batch.errors.data[0].code


@pytest.fixture(params=["folder", "jetstream"])
def cramped(request, tmp_path):
    """A server with room for 12 MiB, and a `restart` for all that uses its disk."""
    disk_mib = {"folder": 16, "jetstream": 24}[request.param]  # the chart gives NATS half
    with small_disk(tmp_path / "disk", disk_mib * 2**20) as disk, contextlib.ExitStack() as servers:
        nats = redis = None
        if request.param == "jetstream":
            config = tmp_path / "nats.conf"
            config.write_text(f'jetstream {{store_dir: "{disk.path}", max_file_store: 12Mi}}')
            nats = Nats("--config", config)
            nats.prefix = disk.prefix
            nats, redis = servers.enter_context(nats), servers.enter_context(Redis())
        stack = servers.enter_context(Stack(tmp_path, nats, redis, env=NULL))
        stack.prefix = disk.prefix

        def restart():
            stack.processes[-1].stop()
            if nats:
                nats.restart()
            stack.serve("--data-dir", disk.path, "--batch-window", 4)

        stack.serve("--data-dir", disk.path, "--batch-window", 4)
        stack.restart = restart
        yield stack


def test_a_full_disk_refuses_what_does_not_fit_and_loses_nothing(cramped):
    client = cramped.client
    kept = upload(client, 3 * MB)
    with pytest.raises(openai.APIStatusError, match="storage is full") as refusal:
        upload(client, 30 * MB)
    assert refusal.value.status_code == 507
    other = upload(client.with_options(api_key="other"), 3 * MB)  # the space has come back

    batch = wait_for(
        client, submit(client, large_answers(90)), lambda b: paused_by(b) or has_ended(b)
    )
    assert paused_by(batch) == "storage_full"
    cramped.restart()
    assert client.files.content(kept.id).content == random.Random(0).randbytes(3 * MB)
    assert client.files.delete(kept.id).deleted
    assert client.with_options(api_key="other").files.delete(other.id).deleted

    batch = wait_for(client, batch, has_ended)
    assert (batch.status, batch.errors) == ("completed", None)
    assert sorted(r["custom_id"] for r in results(client, batch.output_file_id)) == custom_ids(90)
    cramped.http.headers["authorization"] = "Bearer none"
    num_computed = cramped.metric("vllm:request_success_total")
    assert num_computed <= 100 * (90 - 20), "lines were computed again"


def test_a_keys_quota_holds_uploads_and_results_and_spares_other_keys(tmp_path):
    with Stack(tmp_path, env=NULL) as stack:
        stack.serve("--max-stored-bytes", 5 * MB, "--batch-window", 4)
        client = stack.client
        large = upload(client, 4 * MB)
        with pytest.raises(openai.PermissionDeniedError, match="--max-stored-bytes"):
            upload(client, 2 * MB)
        assert upload(client.with_options(api_key="other"), 2 * MB)

        batch = wait_for(client, submit(client, large_answers(40)), paused_by)
        assert (batch.status, paused_by(batch)) == ("in_progress", "storage_quota_exceeded")
        client.files.delete(large.id)
        assert wait_for(client, batch, has_ended).request_counts.completed == 40


def test_a_batch_computes_only_while_its_key_is_let_in(tmp_path):
    endless = [request_line(n, max_tokens=8000, ignore_eos=True) for n in range(1, 200)]
    with Stack(tmp_path, env=NULL) as stack:
        server = stack.serve("--batch-window", 1)
        batch = submit(stack.client, request_line(0) + "".join(endless))
        wait_for(stack.client, batch, lambda latest: latest.request_counts.completed)
        server.stop()

        server = stack.serve("--api-key", "other")
        wait_until(lambda: f"{batch.id} waits for a gateway" in server.log, "the warning", 30)
        stack.http.headers["authorization"] = "Bearer other"
        assert stack.metric("vllm:generation_tokens_total") == 0
        assert f"Running {batch.id}" not in server.log
