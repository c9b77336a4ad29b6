"""Prints the figures in docs/performance.md: `python -m benchmarks.grammars`."""

import asyncio
import json
import statistics
import time

from tokenizers import Tokenizer

from stanchion_shared.wire.sequences import GrammarSpec
from stanchion_worker.constraints.matcher import GrammarLoader
from tests.grammar.fakes import running_service, smol_assets
from tests.grammar.notations.test_structural_tags import tools
from tests.grammar.schema.test_large_schemas import LARGE
from tests.grammar.schema.test_schemas import INTEGER, array, record, string

PROSE = "First we subtract seven from both sides to isolate the term."
STEPS = record(steps=array(record(explanation=string(), output=string())), final_answer=string())
SOLUTION = {"steps": [{"explanation": PROSE, "output": "8x = -30"}] * 3, "final_answer": "-3.75"}


def tool(index):
    return record(
        query=string(minLength=1, maxLength=20 + 5 * index),
        limit=INTEGER | {"minimum": 1, "maximum": 10 + index},
        unit={"enum": ["c", "f", f"k{index}"]},
        when=string(format="date-time"),
        tags=array(string()),
        options={"type": "object"},
    )


def case(schema, answer):
    return GrammarSpec("json_schema", json.dumps(schema)), json.dumps(answer)


CASES = {
    "Steps and a final answer": case(STEPS, SOLUTION),
    "`json_object`": (GrammarSpec("json_object"), json.dumps(SOLUTION)),
    "String, `maxLength` 64": case(string(maxLength=64), PROSE),
    "String, `maxLength` 500": case(string(maxLength=500), PROSE * 4),
    "30 fields with patterns": case(
        record(**{f"f{i}": string(pattern=f"^[a-z ]{{1,{20 + i}}}$") for i in range(30)}),
        {f"f{i}": "hello there" for i in range(30)},
    ),
    "12 optional keys": case(
        {"properties": {f"key_{name}": string() for name in "abcdefghijkl"}},
        {f"key_{name}": "hello there" for name in "lkjihgfedcba"},
    ),
    "64 tools of 6 parameters": (
        GrammarSpec("structural_tag", json.dumps(tools(*map(tool, range(64))))),
        'Let me look. <call>f7{"query": "weather in Paris", "limit": 3, "unit": "c"',
    ),
}


def mean_mask_us(matcher, token_ids):
    started_at = time.perf_counter()
    for token_id in token_ids:
        matcher.advance([token_id], num_left=1000, guess_ids=[], max_draft=0)
    return (time.perf_counter() - started_at) / len(token_ids) * 1e6


async def elapsed_ms(question):
    started_at = time.perf_counter()
    await question
    return (time.perf_counter() - started_at) * 1e3


async def main():
    loader = GrammarLoader(smol_assets())
    tokenizer = Tokenizer.from_str(smol_assets().tokenizer_json)
    async with running_service() as (_, worker):
        print(f"Starting: {await elapsed_ms(worker.compile(GrammarSpec('regex', 'a'))):.0f} ms")
        for name, (spec, text) in CASES.items():
            compile_ms = await elapsed_ms(worker.compile(spec))
            blob = await worker.compile(spec)
            started_at = time.perf_counter()
            grammar = loader.load(blob)
            load_ms = (time.perf_counter() - started_at) * 1e3
            first, later = (
                mean_mask_us(grammar.start(spec.kind), tokenizer.encode(text).ids) for _ in range(2)
            )
            print(
                f"| {name} | {compile_ms:,.0f} ms | {len(blob) >> 10} KiB | {load_ms:.0f} ms "
                f"| {first:,.0f} µs | {later:.0f} µs |"
            )
        for kind, make in LARGE.items():
            specs = (GrammarSpec(k, json.dumps(source)) for k, source in map(make, (200, 2000)))
            small_ms, large_ms = [await elapsed_ms(worker.compile(spec)) for spec in specs]
            print(f"Ten times the {kind}: {large_ms / small_ms:.1f} times as long")
        checks = [await elapsed_ms(worker.check(*case(STEPS, SOLUTION))) for _ in range(101)]
        print(f"Validating: {statistics.median(checks):.2f} ms")


if __name__ == "__main__":
    asyncio.run(main())
