"""The workloads. Each draws all its prompts before it sends the first."""

import asyncio
import bisect
import contextlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from stanchion.bench import conversations, report
from stanchion.bench.client import Client
from stanchion.bench.payloads import Request, completion, random_tokens
from stanchion.bench.reply_reader import Reply, RequestFailedError, gaps_between
from stanchion.bench.report import Metric, Round
from stanchion.bench.settings import WorkloadName


@dataclass(frozen=True)
class Workload:
    metric: Metric
    run: Callable[[Client, random.Random], Awaitable[Round]]


async def _send_all(client: Client, requests: list[Request], at_once: int) -> Round:
    waiting = iter(requests)
    replies = []

    async def send_in_turn() -> None:
        for request in waiting:
            replies.append(await client.send(request))

    async with asyncio.TaskGroup() as group:
        for _ in range(at_once):
            group.create_task(send_in_turn())
    return Round.of(replies)


def _completions(metric: Metric, *, count: int, tokens_in: int, tokens_out: int) -> Workload:
    async def run(client: Client, rng: random.Random) -> Round:
        requests = [completion(random_tokens(rng, tokens_in), tokens_out) for _ in range(count)]
        return await _send_all(client, requests, at_once=count)

    return Workload(metric, run)


def _chats(draw: Callable[[random.Random], Request], *, count: int, at_once: int) -> Workload:
    async def run(client: Client, rng: random.Random) -> Round:
        return await _send_all(client, [draw(rng) for _ in range(count)], at_once)

    return Workload(report.OUTPUT_RATE, run)


def _everyday_chats(temperature: float) -> Workload:
    async def run(client: Client, rng: random.Random) -> Round:
        return await _send_all(client, conversations.everyday(rng, temperature), at_once=1)

    return Workload(report.OUTPUT_RATE, run)


async def _prefix(client: Client, rng: random.Random) -> Round:
    shared = random_tokens(rng, 900)
    requests = [completion(shared + random_tokens(rng, 100), 1) for _ in range(32)]
    return await _send_all(client, requests, at_once=16)


async def _repeat(client: Client, rng: random.Random) -> Round:
    request = completion(random_tokens(rng, 2000), 1)
    cold = await client.send(request)
    replies = [await client.send(request) for _ in range(5)]
    return Round.of(replies, cold_ms=1000 * cold.first_token_s)


async def _interference(client: Client, rng: random.Random) -> Round:
    decode = completion(random_tokens(rng, 32), 8000)
    prefill = completion(random_tokens(rng, 8000), 1)
    arrivals: list[float] = []
    prefilling = None
    async with asyncio.TaskGroup() as group, contextlib.aclosing(client.stream(decode)) as stream:
        async for now in stream:
            arrivals.append(now)
            if prefilling is None:
                prefilling = group.create_task(client.send(prefill))
            elif prefilling.done():
                return Round([prefilling.result()], gaps_between(arrivals))
        raise RequestFailedError(
            "the stream ended before the prompt beside it was answered; the server must run two "
            "requests at once, each with a context of 8,192 tokens"
        )


async def _long(client: Client, rng: random.Random) -> Round:
    options = {"include_usage": True, "continuous_usage_stats": True}
    reply = await client.send(completion(random_tokens(rng, 32), 2048, stream_options=options))
    early_s, late_s = early_and_late_token_times(reply, num_tokens=256)
    return Round.of([reply], early_ms=1000 * early_s, late_ms=1000 * late_s)


def early_and_late_token_times(reply: Reply, num_tokens: int) -> tuple[float, float]:
    """Seconds a token over the first and the last `num_tokens`, widened to whole arrivals."""
    times = reply.arrivals
    if len(times) < 2:
        raise RequestFailedError("the whole answer came at once; turn off any proxy's buffering")
    share = reply.num_output_tokens / len(times)
    counts: Sequence[float] = reply.running_counts or [share * (i + 1) for i in range(len(times))]
    last = len(times) - 1
    early_end = min(last, bisect.bisect_left(counts, counts[0] + num_tokens))
    late_start = max(0, bisect.bisect_right(counts, counts[last] - num_tokens) - 1)

    def per_token_s(start: int, end: int) -> float:
        return (times[end] - times[start]) / max(1, counts[end] - counts[start])

    return per_token_s(0, early_end), per_token_s(late_start, last)


WORKLOADS: dict[WorkloadName, Workload] = {
    "single": _completions(report.OUTPUT_RATE, count=1, tokens_in=32, tokens_out=256),
    "batch": _completions(report.OUTPUT_RATE, count=16, tokens_in=128, tokens_out=128),
    "prefill": _completions(report.PROMPT_RATE, count=1, tokens_in=2048, tokens_out=1),
    "prefix": Workload(report.REQUEST_RATE, _prefix),
    "schema": _chats(conversations.solve_equation, count=16, at_once=8),
    "crowd": _completions(report.OUTPUT_RATE, count=160, tokens_in=128, tokens_out=128),
    "interference": Workload(report.P99_GAP, _interference),
    "repeat": Workload(report.FIRST_TOKEN, _repeat),
    "edit": _chats(conversations.rename_in_text, count=2, at_once=1),
    "keys": _chats(conversations.fill_in_checklist, count=2, at_once=1),
    "chat": _everyday_chats(temperature=0),
    "chat-sampled": _everyday_chats(temperature=0.7),
    "long": Workload(report.LATE_TOKEN_TIME, _long),
}
