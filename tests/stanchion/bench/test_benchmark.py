import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stanchion.bench import turns
from stanchion.bench.reply_reader import ReplyReader
from stanchion.bench.settings import BenchSettings, Target, parse_targets
from stanchion_shared.errors import StartupError
from tests.harness.servers import free_port
from tests.stanchion.bench.fake_server import event, text_event, usage

SINGLE = ("--workloads", "single")


def prompts(server):
    return [tuple(body["prompt"]) for body in server.bodies]


async def test_servers_take_turns_with_the_same_fresh_prompts(bench, one, two, journal):
    report = await bench(f"a={one.url}", f"b={two.url}", *SINGLE, "--rounds=2", "--warmup-rounds=1")
    assert journal == ["model-one", "model-two"] * 3
    assert {body["model"] for body in two.bodies} == {"model-two"}
    assert prompts(one) == prompts(two)
    assert len(set(prompts(one))) == 3
    assert report["workloads"][0]["results"]["b"]["num_requests"] == 2


async def test_each_turn_follows_a_pause(bench, one, two, journal, monkeypatch):
    async def note(seconds):
        journal.append(seconds)

    monkeypatch.setattr(turns, "asyncio", SimpleNamespace(sleep=note))
    await bench(one.url, two.url, *SINGLE, "--pause=7")
    assert journal == [7, "model-one", 7, "model-two"]


async def test_seed_decides_the_prompts(bench, one):
    for seed in (1, 2, 1):
        await bench(one.url, *SINGLE, "--seed", seed)
    first, second, third = prompts(one)
    assert first == third != second


async def test_report_is_printed_and_drawn(bench, one, tmp_path, capsys):
    await bench(f"[red]a={one.url}", "--chart-file", tmp_path / "chart.svg")
    printed, drawn = capsys.readouterr().out, (tmp_path / "chart.svg").read_text()
    for word in ("[red]a", "model-one", "single", "batch", "prefill", "prefix", "schema"):
        assert word in printed
        assert word in drawn


@pytest.mark.parametrize("is_terminal", [True, False])
async def test_progress_is_shown_only_in_a_terminal(bench, one, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    await bench(f"a={one.url}", *SINGLE)
    shown = capsys.readouterr().err
    assert ("single, round 1, a" in shown) == (" replies" in shown) == is_terminal


async def test_one_failed_request_voids_that_server_in_that_workload(bench, one, two, capsys):
    async def fail_once(peer, body):
        if len(two.bodies) == 2:
            return peer.refuse(503, "no room")
        return await two.generate(peer, body)

    two.answer = fail_once
    servers = f"a={one.url}", f"b={two.url}"
    report = await bench(*servers, "--workloads=single,prefill", "--rounds=3", succeeds=False)
    single, prefill = (workload["results"] for workload in report["workloads"])
    assert single["b"] == {"status": "failed", "error": "round 2: HTTP 503: no room"}
    assert len(single["a"]["rounds"]) == len(prefill["b"]["rounds"]) == 3
    assert "b failed in round 2: HTTP 503: no room" in capsys.readouterr().out


def report_usage(prompt_tokens, completion_tokens):
    async def answer(peer, body):
        counts = usage(prompt_tokens, completion_tokens)
        peer.reply(200, text_event("a", "stop") + event(usage=counts))

    return answer


async def drop_connection(peer, body):
    peer.open_stream()
    await peer.send(text_event("a"))


async def speak_another_protocol(peer, body):
    peer.write_raw(b"INFO {}\r\n")


async def redirect(peer, body):
    peer.write_raw(b"HTTP/1.1 307 X\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n")


async def hang_up(peer, body):
    pass


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (report_usage(128, 9), "wrote 9 of 128 tokens"),
        (report_usage(64, 128), "read 64 of 128 prompt tokens"),
        (drop_connection, "closed before the answer was complete"),
        (speak_another_protocol, "not HTTP"),
        (hang_up, "closed before the answer was complete"),
        (redirect, "HTTP 307"),
    ],
)
async def test_less_work_than_was_asked_for_is_a_failure(bench, one, answer, message):
    one.answer = answer
    report = await bench(f"a={one.url}", "--workloads=batch", succeeds=False)
    assert message in report["workloads"][0]["results"]["a"]["error"]


async def test_body_may_end_with_the_connection(bench, one):
    async def answer(peer, body):
        peer.write_raw(b"HTTP/1.0 200 OK\r\n\r\n" + text_event("a", "length", usage=usage(32, 256)))

    one.answer = answer
    report = await bench(f"a={one.url}", *SINGLE)
    assert report["workloads"][0]["results"]["a"]["num_output_tokens"] == 256


async def test_silent_server_times_out(bench, one):
    one.answer = lambda peer, body: asyncio.Event().wait()
    report = await bench(f"a={one.url}", *SINGLE, "--timeout=0.5", succeeds=False)
    assert "raise --timeout" in report["workloads"][0]["results"]["a"]["error"]


async def test_stream_may_outlast_the_timeout_while_it_is_not_silent(bench, one):
    async def answer(peer, body):
        peer.open_stream()
        for _ in range(30):
            await peer.send(text_event("a"))
            await asyncio.sleep(0.05)
        await peer.send(text_event("", "length", usage=usage(32, 256)))
        await peer.send(b"")

    one.answer = answer
    await bench(one.url, *SINGLE, "--timeout=1")


async def test_malformed_chunk_does_not_hang_the_run(bench, one, monkeypatch):
    has_begun = asyncio.Event()
    monkeypatch.setattr(ReplyReader, "feed", lambda *_: has_begun.set())

    async def answer(peer, body):
        peer.open_stream()
        await peer.send(text_event("a"))
        await has_begun.wait()
        peer.write_raw(b"no chunk\r\n")

    one.answer = answer
    await bench(one.url, *SINGLE, "--timeout=0.5", succeeds=False)


async def test_unreachable_server_stops_the_run_before_it_starts(bench, one):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(StartupError, match=f"Cannot read {url}/v1/models: no connection"):
        await bench(one.url, url)
    assert not one.bodies


async def test_api_key_is_presented_and_never_reported(bench, one):
    one.api_key = "sesame"
    with pytest.raises(StartupError, match="HTTP 401: wrong key"):
        await bench(one.url, *SINGLE)
    assert "sesame" not in str(await bench(one.url, *SINGLE, "--api-key=sesame"))


async def test_api_key_that_cannot_be_a_header_is_refused(bench, one):
    with pytest.raises(StartupError, match="--api-key holds a line break"):
        await bench(one.url, "--api-key=open\nsesame")


async def test_unwritable_output_stops_the_run_before_it_starts(bench, one, tmp_path):
    with pytest.raises(StartupError, match="Cannot write"):
        await bench(one.url, "--chart-file", tmp_path / "absent" / "chart.svg")
    assert not one.bodies


async def test_process_exits_with_1_after_a_failure(one):
    one.answer = report_usage(32, 1)
    command = sys.executable, "-m", "stanchion", "bench", one.url, *SINGLE
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    printed, _ = await process.communicate()
    assert process.returncode == 1
    assert b"failed in warm-up 1" in printed


def test_other_commands_do_not_load_it():
    script = "import sys, stanchion.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [m for m in modules if m.startswith("stanchion.bench.")] == []


def test_lists_can_be_variables(monkeypatch):
    monkeypatch.setenv("STANCHION_WORKLOADS", "long, edit,long")
    assert BenchSettings().workload_names == ["long", "edit"]


@pytest.mark.parametrize(
    ("argument", "target"),
    [
        ("a=http://127.0.0.1:1/v1/", Target("a", "http://127.0.0.1:1")),
        ("127.0.0.1:1", Target("127.0.0.1:1", "http://127.0.0.1:1")),
        ("np=1=https://[::1]/llm", Target("np=1", "https://[::1]/llm")),
    ],
)
def test_urls_are_read_as_people_write_them(argument, target):
    assert parse_targets([argument]) == [target]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a="], "no HTTP URL"),
        (["ftp://127.0.0.1"], "no HTTP URL"),
        (["127.0.0.1:99999"], "no HTTP URL"),
        (["http://me:secret@127.0.0.1"], "holds credentials"),
        (["a=127.0.0.1:1", "b=127.0.0.1:1/v1"], "given twice"),
        (["a=127.0.0.1:1", "a=127.0.0.1:2"], "Two servers are called a"),
    ],
)
def test_unusable_urls_are_refused(arguments, message):
    with pytest.raises(StartupError, match=message):
        parse_targets(arguments)
