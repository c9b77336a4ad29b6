"""Classifies prompts that share most of their tokens, with the real model, through `LLM`.

    python -m benchmarks.shared_prompts [--prompts 1000] [--tokens 200] [--sample 30]

The pool has room for three prompts, and four prefixes take turns.
"""

import argparse
import random
import time
from itertools import pairwise

from stanchion import LLM, SamplingParams
from tests.harness.servers import MODEL

BYTES_PER_TOKEN = 23040  # of this model's KV cache
PARAMS = SamplingParams(temperature=0.6, top_p=0.15, max_tokens=1, regex="yes|no", seed=0)


def shared_length(first, second):
    return next(i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)


def timed(prompts, **settings):
    with LLM(MODEL, **settings) as llm:
        llm.generate("Compile the grammar first.", PARAMS, use_tqdm=False)
        started_at = time.monotonic()
        outputs = llm.generate(prompts, PARAMS, use_tqdm=False)
        return outputs, (time.monotonic() - started_at) / len(prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=200, help="in each prompt, 90%% shared")
    parser.add_argument("--sample", type=int, default=30, help="prompts to run without the cache")
    options = parser.parse_args()

    rng, num_own = random.Random(0), options.tokens // 10
    prefixes = [rng.choices(range(300, 40_000), k=options.tokens - num_own) for _ in range(4)]
    prompts = [
        prefixes[n % 4] + rng.choices(range(300, 40_000), k=num_own) for n in range(options.prompts)
    ]
    num_shared = sum(shared_length(*pair) for pair in pairwise(sorted(prompts)))
    num_distinct = options.prompts * options.tokens - num_shared

    outputs, warm_s = timed(prompts, kv_cache_memory=3 * options.tokens * BYTES_PER_TOKEN)
    sample, cold_s = timed(prompts[: options.sample], enable_prefix_caching=False)
    num_computed = sum(options.tokens - output.num_cached_tokens for output in outputs)
    print(f"computed {num_computed:,} tokens, of which {num_distinct:,} are distinct")
    print(f"{warm_s * 1000:.1f} ms a prompt, {cold_s * 1000:.1f} ms with the cache off")
    print(f"{cold_s / warm_s:.1f} times faster")

    answers = [output.outputs[0].text for output in outputs]
    assert set(answers) <= {"yes", "no"}, set(answers)
    assert answers[: options.sample] == [output.outputs[0].text for output in sample]
    assert num_computed <= 1.05 * num_distinct
    assert cold_s >= 5 * warm_s


if __name__ == "__main__":
    main()
