import gzip
import json
from contextlib import nullcontext

import pytest

from stanchion.offline import batch_command
from stanchion.offline.batch_command import run_batch
from stanchion.offline.settings import BatchSettings
from stanchion_gateway.protocols.adapter import Reply
from stanchion_shared.errors import StartupError
from tests.gateway.batches.batch_files import custom_ids, parse, request_line, request_lines
from tests.gateway.batches.keyed_server import keyed_server
from tests.harness.fleet import FAKE, kill
from tests.harness.servers import MODEL, wait_until
from tests.harness.stack import Process


def test_a_killed_run_carries_on(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(request_lines(200) + "\n{oops", encoding="utf-16", newline="\r\n")
    command = tmp_path / "log", "batch", source, "-o", output, "--model", MODEL

    first = Process(*command, "--batch-window", 1, env=FAKE)
    try:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 2, "answers")
    finally:
        kill(first)
    kept = output.read_bytes().rpartition(b"\n")[0]
    output.write_bytes(kept + b'\n{"id":"batch_req_0')

    assert Process(*command, env=FAKE).popen.wait(90) == 1, first.log
    assert output.read_bytes().startswith(kept)
    results = parse(output.read_text())
    assert sorted(r["custom_id"] for r in results if r["response"]) == custom_ids(200)
    assert [r["error"]["message"][:9] for r in results if r["error"]] == ["Line 202 "]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with keyed_server(tmp_path_factory.mktemp("batches")) as stack:
        yield stack


@pytest.fixture
def run(server, tmp_path):
    async def run(text, **settings):
        (tmp_path / "in").write_text(text)
        files = {"input_file": tmp_path / "in", "output_file": tmp_path / "out"}
        remote = {"url": f"{server.url}/v1/", "api_key": "none", "batch_window": 16}
        return await run_batch(BatchSettings(**files | remote | settings))

    return run


async def test_a_mended_line_is_all_that_runs_again(run, tmp_path):
    assert not await run(request_lines(30) + "{oops")
    answers = [r for r in parse((tmp_path / "out").read_text()) if r["response"]]
    assert await run(request_lines(31))
    results = parse((tmp_path / "out").read_text())
    assert results[:30] == answers
    assert [r["custom_id"] for r in results[30:]] == ["r30"]


async def test_mistakes_leave_the_output_alone(run, tmp_path):
    output = tmp_path / "out"
    assert await run(request_lines(1))
    before = output.read_text()
    with pytest.raises(StartupError, match=r"Line 2 of \S+ \(custom_id 'r0'\) has changed"):
        await run(request_line(1) + request_line(0, prompt="another"))
    with pytest.raises(StartupError, match="no longer has the request with custom_id 'r0'"):
        await run(request_line(1))
    (tmp_path / "in.gz").write_bytes(gzip.compress(request_lines(1).encode()))
    with pytest.raises(StartupError, match=r"in\.gz is compressed with gzip"):
        await run("", input_file=tmp_path / "in.gz")
    with pytest.raises(StartupError, match="refused the API key"):
        await run(request_lines(2), api_key="wrong")
    with pytest.raises(StartupError, match="both the input and the output"):
        await run(request_lines(2), output_file=tmp_path / "in")
    with pytest.raises(StartupError, match="absent: No such file"):
        await run("", input_file=tmp_path / "absent")
    assert output.read_text() == before

    for notes in ("my notes", '{"id": "survey-1", "response": null}\n'):
        output.write_text(notes)
        with pytest.raises(StartupError, match="not a batch result"):
            await run(request_lines(1))
        assert output.read_text() == notes


async def test_one_models_answers_are_not_taken_for_anothers(run):
    assert await run(request_lines(1))
    assert await run(request_lines(1), url=None, model=MODEL)
    with pytest.raises(StartupError, match=f"answers from {MODEL}, not another"):
        await run(request_lines(1), url=None, model="another")


async def test_a_server_that_now_has_another_model_adds_nothing(run, tmp_path):
    output = tmp_path / "out"
    assert await run(request_lines(1))
    output.write_text(before := output.read_text().replace(MODEL, "earlier"))
    with pytest.raises(StartupError, match=f"answers from earlier, not {MODEL}"):
        await run(request_lines(40))
    assert output.read_text() == before
    assert await run(request_line(0) + request_line(1, model=MODEL))  # this line asks for it


@pytest.mark.parametrize("where", [{}, {"url": None, "model": MODEL}], ids=["remote", "local"])
async def test_another_adapter_of_the_same_name_adds_nothing(run, tmp_path, monkeypatch, where):
    fingerprints = iter(["x-lora-aaa", "y-lora-aaa", "x-lora-bbb"])

    async def post(_):
        body = {"model": "sql", "system_fingerprint": next(fingerprints)}
        return Reply(200, "", json.dumps(body).encode())

    monkeypatch.setattr(batch_command, "_server", lambda _: nullcontext(post))
    assert await run(request_lines(1, model="sql"), **where)
    assert await run(request_lines(2, model="sql"), **where)
    with pytest.raises(StartupError, match=r"from sql \(adapter aaa\), not sql \(adapter bbb\)"):
        await run(request_lines(3, model="sql"), **where)
    assert len(parse((tmp_path / "out").read_text())) == 2


async def test_an_indented_array_with_integer_ids_is_answered(run, tmp_path):
    requests = [each | {"custom_id": n} for n, each in enumerate(parse(request_lines(3)))]
    assert await run(json.dumps(requests[:2], indent=2))
    assert await run(json.dumps(requests))
    assert sorted(r["custom_id"] for r in parse((tmp_path / "out").read_text())) == [0, 1, 2]


async def test_the_first_failure_is_shown(run, caplog):
    assert not await run(request_lines(3, model="gpt-4o"))
    assert caplog.text.count("The model 'gpt-4o' does not exist") == 1


async def test_a_server_without_a_worker_is_waited_for_but_a_local_engine_is_not(
    run, monkeypatch, caplog
):
    error = {"error": {"code": "queue_timeout", "message": "No worker took the request"}}
    refusal = Reply(503, "", json.dumps(error).encode())
    replies = iter([refusal, refusal, refusal, Reply(200, "", b"{}")])

    async def post(_):
        return next(replies)

    monkeypatch.setattr(batch_command, "_server", lambda _: nullcontext(post))
    with pytest.raises(StartupError, match="Run the command again"):
        await run(request_lines(1), url=None, model=MODEL)
    assert await run(request_lines(1))
    assert caplog.text.count("Line 1 will be sent again: No worker took") == 1


def test_vllms_key_is_not_sent_to_another_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert BatchSettings(input_file="in", output_file="out", url="http://127.0.0.1:1").api_key == []
