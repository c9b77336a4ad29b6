"""Reads a trace in Mooncake's format, and replays it as a workload."""

import asyncio
import random
import time
from pathlib import Path
from typing import Annotated

import msgspec

from stanchion.bench.client import Client
from stanchion.bench.payloads import completion, random_tokens
from stanchion.bench.report import OUTPUT_RATE, Round
from stanchion.bench.workloads import Workload
from stanchion_gateway.batches.json_values import UnreadableFileError, ValueFinder
from stanchion_shared.errors import StartupError

# A block of the original is 512 tokens. At 16, every prompt fits a small model's context.
_TOKENS_PER_BLOCK = 16


class Entry(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1e15)]  # milliseconds
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: Annotated[list[int], msgspec.Meta(min_length=1)]


def read_trace(path: Path, limit: int | None) -> list[Entry]:
    """Returns the earliest `limit` entries, in order of time."""
    try:
        values = list(ValueFinder().feed(path.read_bytes(), is_last=True))
    except OSError as error:
        raise StartupError(f"Cannot read the trace {path}: {error.strerror}") from None
    except UnreadableFileError as error:
        raise StartupError(f"The trace {path} {error}") from None
    entries = []
    for value in values:
        try:
            entries.append(msgspec.json.decode(value.text, type=Entry, strict=False))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StartupError(
                f"{path}, line {value.line}: {error}; each request must be a JSON object with "
                "timestamp, output_length and hash_ids"
            ) from None
    if not entries:
        raise StartupError(f"The trace {path} holds no requests; give one JSON object a line")
    return sorted(entries, key=lambda entry: entry.timestamp)[:limit]


def reusable_share(entries: list[Entry]) -> float:
    """The share of blocks that an unlimited cache would hit."""
    prefixes: dict[tuple[int | None, int], int] = {}
    for entry in entries:
        parent = None
        for hash_id in entry.hash_ids:
            parent = prefixes.setdefault((parent, hash_id), len(prefixes))
    return 1 - len(prefixes) / sum(len(entry.hash_ids) for entry in entries)


def replay(entries: list[Entry], speed: float) -> Workload:
    hash_ids = sorted({hash_id for entry in entries for hash_id in entry.hash_ids})
    delays_s = [(entry.timestamp - entries[0].timestamp) / 1000 / speed for entry in entries]
    share = reusable_share(entries)

    async def run(client: Client, rng: random.Random) -> Round:
        blocks = {hash_id: random_tokens(rng, _TOKENS_PER_BLOCK) for hash_id in hash_ids}
        requests = [
            completion(
                [token for hash_id in entry.hash_ids for token in blocks[hash_id]],
                max(1, entry.output_length),
            )
            for entry in entries
        ]
        start = time.perf_counter()
        sends = []
        async with asyncio.TaskGroup() as group:
            for delay_s, request in zip(delays_s, requests, strict=True):
                await asyncio.sleep(start + delay_s - time.perf_counter())
                sends.append(group.create_task(client.send(request)))
        return Round.of([send.result() for send in sends], reusable_share=share)

    return Workload(OUTPUT_RATE, run)
