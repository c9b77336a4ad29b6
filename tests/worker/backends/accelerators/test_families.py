"""A family of each kind on each accelerator: by hand in a spoilt pool, and through the engine."""

from functools import partial

import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import choose_cuda, choose_npu
from tests.architectures import write_model
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.stepping import batched_logits, load, logits_of, random_tokens
from tests.worker.models import proof
from tests.worker.models.families import tiny_dense
from tests.worker.models.families.tiny_experts import write_variant
from tests.worker.models.families.tiny_hybrids import write_hybrid

WRITERS = {
    name: partial(write, name=name)
    for write, names in {
        tiny_dense.write: ("gemma2", "gemma4-small", "ministral3", "phi4-long-rope"),
        write_variant: ("gpt-oss", "llama4-scout", "deepseek-v2", "deepseek-v3.2"),
        write_hybrid: ("qwen3.5", "granite", "nemotron-moe", "lfm2"),
    }.items()
    for name in names
}
DEVICES = ["npu", pytest.param("cuda", marks=pytest.mark.slow)]
# For a cap, sinks in float16, chunks shorter than a page, and small latents.
PORTABLE_ON_NPU = {"gemma2", "gpt-oss", "llama4-scout", "deepseek-v2", "deepseek-v3.2"}
# In float32 no rounding tips a router or an indexer.
OPTIONS = {"dtype": "float32", "kv_cache_bytes": 2**25, "max_step_tokens": 32}


@pytest.mark.skipif(not scenarios.IS_INTERPRETED, reason="it runs on the stand-ins")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WRITERS)
def test_float16_is_close_to_the_reference_cold_and_cached(tmp_path, device, name):
    runner = proof.assert_close_on(device, WRITERS[name](tmp_path))
    has_kernels = device == "cuda" or name not in PORTABLE_ON_NPU
    assert ("attention by torch" not in runner.traits.arithmetic) == has_kernels


@pytest.mark.skipif(scenarios.IS_INTERPRETED, reason="it takes minutes in the interpreter")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.002), ("bfloat16", 0.2)])
@pytest.mark.parametrize("name", WRITERS)
def test_a_gpu_is_close_to_the_reference_in_any_batch(
    gpu, tmp_path, caplog, name, dtype, tolerance
):
    """In 16 bits a rounding can tip a router, so a few positions may be far off."""
    folder, tokens = WRITERS[name](tmp_path), random_tokens(150)
    expected = logits_of(load("portable", folder, kv_cache_bytes=2**25), tokens).log_softmax(1)
    caplog.clear()
    runner = scenarios.load_on(choose_cuda, gpu, folder, **OPTIONS | {"dtype": dtype})
    assert not caplog.messages
    steps = batched_logits(runner, [tokens, tokens[:40]], [expected] * 2, seed=1)
    errors = torch.cat([(x.cpu().log_softmax(1) - wanted).abs().amax(1) for x, wanted in steps])
    assert errors.isfinite().all()
    assert errors.quantile(1 if dtype == "float32" else 0.5) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v2", "qwen3.5", "nemotron-moe"])
def test_experts_latents_and_states_decode_in_graphs(gpu, tmp_path, caplog, replays, name):
    folder, prompts = WRITERS[name](tmp_path), {}
    runner = scenarios.load_on(choose_cuda, gpu, folder, **OPTIONS | {"max_step_tokens": 4})
    assert "Graphs cannot" not in caplog.text
    replays.clear()
    rig = scenarios.rig_for(runner, step_tokens=4)
    for seed in range(3):
        ids = random_tokens(2 + seed, seed)
        prompts[rig.add(ids, 4, sampling=Sampling(seed, num_top_logprobs=0))] = ids
    rig.finish()
    assert len(replays) >= 3
    scenarios.check_against_portable(rig, folder, prompts, 0.002)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss", "qwen3.5", "nemotron-moe"])
def test_a_next_turn_is_served_from_the_cache(request, tmp_path, caplog, device, name):
    folder = WRITERS[name](tmp_path)
    choose, fixture = (choose_cuda, "gpu") if device == "cuda" else (choose_npu, "npu")
    runner = scenarios.load_on(
        choose, request.getfixturevalue(fixture), folder, enforce_eager=True, **OPTIONS
    )
    assert "self-check" not in caplog.text
    rig, sampling = scenarios.rig_for(runner, step_tokens=32), Sampling(num_top_logprobs=0)
    first = rig.run(prompt_ids := random_tokens(50), 3, sampling=sampling)
    history = prompt_ids + rig.tokens(first)
    second = rig.run(next_ids := history + random_tokens(9, seed=1), 3, sampling=sampling)
    assert rig.cached(second) == len(history) - 1
    scenarios.check_against_portable(rig, folder, {first: prompt_ids, second: next_ids}, 0.002)


@pytest.mark.slow
def test_graphs_run_ahead_over_several_groups_and_past_a_window(gpu, tmp_path, caplog, replays):
    folder = write_model(tmp_path, "gemma2", num_hidden_layers=2, sliding_window=5)
    runner = scenarios.load_on(choose_cuda, gpu, folder, **OPTIONS | {"max_step_tokens": 8})
    assert not caplog.messages
    assert len(runner.traits.groups) == 2
    replays.clear()
    rig, prompts = scenarios.rig_for(runner, step_tokens=8, speculates=False), {}
    for seed, count in enumerate([22, 9]):
        ids = random_tokens(4, seed)
        prompts[rig.add(ids, count, sampling=Sampling(seed, num_top_logprobs=0))] = ids
    rig.finish()
    scenarios.check_against_portable(rig, folder, prompts, 0.002)
    assert replays == [False] * 3 + [True] * 19
