import asyncio
from typing import get_args

import pytest

from stanchion.bench.settings import WorkloadName
from stanchion.bench.workloads import WORKLOADS
from tests.stanchion.bench.fake_server import CHAT_OUTPUT_TOKENS, CHAT_PROMPT_TOKENS, text_event


@pytest.fixture
def play(bench, one):
    async def run(workload, **options):
        report = await bench(f"one={one.url}", "--workloads", workload, **options)
        return report["workloads"][0]["results"]["one"]

    return run


def test_every_name_has_a_workload():
    assert list(WORKLOADS) == list(get_args(WorkloadName))


@pytest.mark.parametrize(
    ("workload", "count", "tokens_in", "tokens_out"),
    [
        ("single", 1, 32, 256),
        ("batch", 16, 128, 128),
        ("prefill", 1, 2048, 1),
        ("prefix", 32, 1000, 1),
        ("schema", 16, CHAT_PROMPT_TOKENS, CHAT_OUTPUT_TOKENS),
        ("crowd", 160, 128, 128),
        ("repeat", 5, 2000, 1),
        ("edit", 2, CHAT_PROMPT_TOKENS, CHAT_OUTPUT_TOKENS),
        ("keys", 2, CHAT_PROMPT_TOKENS, CHAT_OUTPUT_TOKENS),
        ("chat", 4, CHAT_PROMPT_TOKENS, CHAT_OUTPUT_TOKENS),
        ("chat-sampled", 4, CHAT_PROMPT_TOKENS, CHAT_OUTPUT_TOKENS),
        ("long", 1, 32, 2048),
    ],
)
async def test_workload_has_its_documented_size(play, workload, count, tokens_in, tokens_out):
    result = await play(workload)
    assert result["num_requests"] == count
    assert result["num_prompt_tokens"] == count * tokens_in
    assert result["num_output_tokens"] == count * tokens_out


@pytest.mark.parametrize(
    ("workload", "at_once"), [("batch", 16), ("prefix", 16), ("schema", 8), ("crowd", 160)]
)
async def test_requests_are_open_together(play, one, workload, at_once):
    barrier = asyncio.Barrier(at_once)

    async def wait_for_the_rest(peer, body):
        async with asyncio.timeout(30):
            await barrier.wait()
        return await one.generate(peer, body)

    one.answer = wait_for_the_rest
    assert (await play(workload))["status"] == "ok"


@pytest.mark.parametrize("workload", ["single", "schema"])
async def test_no_sampling_setting_is_left_to_the_server(play, one, workload):
    await play(workload)
    expected = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0, "repeat_penalty": 1}
    assert expected.items() <= one.bodies[0].items()
    assert one.bodies[0].get("ignore_eos", False) == (workload == "single")


async def test_prefix_shares_900_tokens(play, one):
    await play("prefix")
    assert len({tuple(body["prompt"][:900]) for body in one.bodies}) == 1
    assert len({tuple(body["prompt"][:902]) for body in one.bodies}) == 32


async def test_repeat_leaves_the_cold_request_out(play, one):
    result = await play("repeat")
    assert len(one.bodies) == 6
    assert result["cached_share"] == 1
    assert list(result["details"]) == ["cold_ms"]


async def test_interference_prefills_beside_a_stream_and_then_abandons_it(play, one):
    abandoned = asyncio.Event()

    async def decode_without_end(peer, body):
        if body["max_tokens"] == 1:
            return await one.generate(peer, body)
        peer.open_stream()
        try:
            for _ in range(100_000):
                await peer.send(text_event("a"))
        finally:
            abandoned.set()

    one.answer = decode_without_end
    result = await play("interference")
    assert [len(body["prompt"]) for body in one.bodies] == [32, 8000]
    assert result["median"] == result["gap_ms"]["p99"]
    await abandoned.wait()


async def test_interference_fails_on_a_server_that_runs_one_request_at_a_time(play, one):
    async def leave_the_prompt_waiting(peer, body):
        if body["max_tokens"] == 1:
            await asyncio.Event().wait()
        return await one.generate(peer, body)

    one.answer = leave_the_prompt_waiting
    assert "two requests at once" in (await play("interference", succeeds=False))["error"]
