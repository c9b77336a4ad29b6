"""What every device is put through. It needs neither a tokenizer nor xgrammar."""

import os
import random

import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions
from tests.harness import builders
from tests.worker.backends.stepping import load, logits_of
from tests.worker.rig import Rig

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter's bfloat16 arithmetic is wrong.
CUDA_TYPES = [torch.float16] if IS_INTERPRETED else [torch.float16, torch.bfloat16]
IS_ON_NPU = bool(os.environ.get("TEST_ON_NPU"))  # as `make test-npu` sets it
on_the_npu_stand_in = pytest.mark.skipif(IS_ON_NPU, reason="it runs on the stand-in")
YES, NO = 40, 41


def load_on(choose, device, folder, **options):
    return ModelRunner(*choose(RunnerOptions(folder=folder, **options), device))


def rig_for(runner, **options):
    size = runner.traits.vocab_size
    return Rig(runner=runner, **{"assets": builders.assets(size, size)} | options)


def ragged_plans(rng, block_size, num_blocks, num_steps, max_tokens):
    """Mixed steps over scattered blocks. New sequences fork from old ones, often mid-block."""
    free, sequences = rng.sample(range(num_blocks), num_blocks), [[0, []]]  # [length, table]
    for _ in range(num_steps):
        copies, chunks = [], []
        length, table = rng.choice(sequences)
        if length:
            cut = rng.choice([rng.randint(1, length), length, length // block_size * block_size])
            num_shared, num_copied = divmod(cut, block_size)
            sequences.append([cut, [*table[:num_shared], free.pop()]])
            if num_copied:
                copies.append(BlockCopy(table[num_shared], sequences[-1][1][-1], num_copied))
        for sequence in rng.sample(sequences, min(len(sequences), 4)):
            start, table = sequence
            to_edge = block_size - start % block_size
            count = rng.choice([1, 1, 3, to_edge, to_edge + 1, rng.randint(1, max_tokens)])
            sequence[0] += count if start else max_tokens
            while len(table) * block_size < sequence[0]:
                table.append(free.pop())
            chunks.append(Chunk(start, sequence[0] - start, list(table)))
        rows = range(sum(chunk.num_tokens for chunk in chunks))
        yield StepPlan([rng.randrange(64) for _ in rows], chunks, copies, list(rows))


def check_against_portable(rig, folder, prompts, tolerance):
    """The logprob of every generated token is what a run without cache or batch gives."""
    reference = load("portable", folder, kv_cache_bytes=2**24)
    assert not rig.failures
    for attempt_id, prompt_ids in prompts.items():
        output_ids = rig.tokens(attempt_id)
        rows = logits_of(reference, prompt_ids + output_ids)[len(prompt_ids) - 1 : -1]
        expected = rows.log_softmax(1)[range(len(output_ids)), output_ids].tolist()
        actual = [entry.logprob for entry in rig.logprobs(attempt_id)]
        assert actual == pytest.approx(expected, abs=tolerance)


def chat_for_six_turns(rig, answer_tokens=3):
    """Each turn must find the one before in the cache, to the token."""
    rng, history, prompts = random.Random(0), [], {}
    for turn in range(6):
        prompt_ids = history + rng.choices(range(20, 500), k=23)
        attempt_id = rig.run(prompt_ids, answer_tokens, sampling=Sampling(turn, num_top_logprobs=0))
        assert rig.cached(attempt_id) == max(len(history) - 1, 0)
        prompts[attempt_id], history = prompt_ids, prompt_ids + rig.tokens(attempt_id)
    assert len(history) > 128
    return prompts


def bulk_prompts(count, length):
    """Three families, each with 85% in common."""
    rng = random.Random(count)
    prefixes = [rng.choices(range(50, 500), k=length * 85 // 100) for _ in range(3)]
    return [
        rng.choice(prefixes) + rng.choices(range(50, 500), k=rng.randint(1, length * 15 // 100))
        for _ in range(count)
    ]


def ask_yes_or_no(rig, prompts, max_tokens):
    """All at once. Banning every other token gives the same mask as a grammar would."""
    sampling = Sampling(7, temperature=0.6, top_p=0.15, num_top_logprobs=0)
    banned = tuple(set(range(rig.runner.traits.vocab_size)) - {YES, NO})
    fields = {"sampling": sampling, "min_tokens": max_tokens, "stop_token_ids": banned}
    asked = {rig.add(prompt_ids, max_tokens, **fields): prompt_ids for prompt_ids in prompts}
    rig.finish()
    rig.check_pool()
    assert not rig.failures
    for attempt_id in asked:
        assert len(rig.tokens(attempt_id)) == max_tokens
        assert set(rig.tokens(attempt_id)) <= {YES, NO}
    return asked
