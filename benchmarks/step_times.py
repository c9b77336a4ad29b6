"""Times single steps of the cpu backend, without the server around it.

python -m benchmarks.step_times FOLDER [QUANTIZATION]
"""

import statistics
import sys
import time
from pathlib import Path

from stanchion_shared.process.machine import available_cores
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.plan import Chunk, Draw, StepPlan
from tests.worker.backends.stepping import load, random_tokens

SAMPLING = Sampling(temperature=0.8, top_p=0.95, top_k=40)
SECONDS_PER_SHAPE = 1.0


def own_blocks(sequence: int, count: int = 16) -> list[int]:
    return list(range(16 * sequence, 16 * sequence + count))


# The chunks of each shape, and how many rows at the end of each chunk are drawn from.
SHAPES = {
    "single": ([Chunk(160, 1, own_blocks(0))], 1),
    "draft of 4": ([Chunk(160, 4, own_blocks(0))], 4),
    "draft of 8": ([Chunk(160, 8, own_blocks(0))], 8),
    "batch": ([Chunk(192, 1, own_blocks(i)) for i in range(16)], 1),
    "prefill": ([Chunk(768, 512, own_blocks(0, 80))], 1),
    "prefix": ([Chunk(900, 100, own_blocks(0, 56) + own_blocks(4 + i)) for i in range(5)], 1),
}


def main(folder: str, quantization: str | None = None) -> None:
    runner = load("cpu", Path(folder), quantization=quantization, num_threads=available_cores())
    # Blocks that were never written all map to one page of zeros, and would be read too fast.
    for block in range(0, 256, 16):
        chunks = [Chunk(0, 1, [block + i]) for i in range(16)]
        runner.forward(StepPlan(random_tokens(16), chunks, [], []))
    for name, (chunks, num_drawn) in SHAPES.items():
        size = chunks[0].num_tokens
        tokens = random_tokens(size * len(chunks))
        rows = [row for row in range(len(tokens)) if row % size >= size - num_drawn]
        plan, draws = (
            StepPlan(tokens, chunks, [], rows),
            [Draw(i, SAMPLING) for i in range(len(rows))],
        )
        times = []
        while sum(times) < SECONDS_PER_SHAPE:
            start = time.perf_counter()
            runner.forward(plan)
            runner.sample(draws)
            times.append(time.perf_counter() - start)
        print(f"{name:12}{statistics.median(times) * 1000:8.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
