"""Bulk yes/no over shared prefixes, in a pool that evicts and preempts: for compute-sanitizer."""

import argparse
import tempfile
from pathlib import Path

import torch

from stanchion_worker.backends.builtin import choose_cuda
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios

SHAPE = {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
BYTES_PER_TOKEN = 2 * 2 * 2 * 128 * 2
TOLERANCE = 0.02
# Two logprobs that are each within the tolerance can swap places if they are closer than this.
TIE = 2 * TOLERANCE


def run(folder, device, *, enforce_eager, num_prompts=100, length=800, step_tokens=512):
    write_llama(folder, dtype=torch.float16, **SHAPE)
    pool_tokens = length * 3 // 2
    runner = scenarios.load_on(
        *(choose_cuda, device, folder),
        enforce_eager=enforce_eager,
        kv_cache_bytes=pool_tokens * BYTES_PER_TOKEN,
        max_step_tokens=step_tokens,
    )
    assert "by torch" not in runner.traits.arithmetic, runner.traits.arithmetic
    prompts = scenarios.bulk_prompts(num_prompts, length)

    cached, uncached = (
        scenarios.rig_for(runner, caches=caches, step_tokens=step_tokens)
        for caches in (True, False)
    )
    asked = scenarios.ask_yes_or_no(cached, prompts, 1)
    assert any(map(cached.cached, asked))
    scenarios.check_against_portable(cached, folder, asked, TOLERANCE)
    for first, second in zip(asked, scenarios.ask_yes_or_no(uncached, prompts, 1), strict=True):
        assert abs(cached.logprobs(first)[0].logprob - uncached.logprobs(second)[0].logprob) <= TIE

    # Answers that together outgrow the pool, though each prompt was admitted with room to spare.
    num_rivals = 3
    short = [prompt_ids[-pool_tokens // 6 :] for prompt_ids in prompts[:num_rivals]]
    asked = scenarios.ask_yes_or_no(cached, short, pool_tokens // 4)
    assert cached.report.num_preemptions
    scenarios.check_against_portable(cached, folder, asked, TOLERANCE)
    print(f"{num_prompts} answers agree, and so do {num_rivals} long ones through preemption")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--enforce-eager", action="store_true")
    with tempfile.TemporaryDirectory() as name:
        run(Path(name), torch.device("cuda"), enforce_eager=parser.parse_args().enforce_eager)
