"""Decoding speed with random weights, beside transformers and the limit that memory sets.

The weights pass through the temporary folder, which needs 16 GB.
"""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import choose_cuda
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.stepping import logits_of, random_tokens

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}
AIM = 0.8  # of the limit, at batch 1
SAMPLINGS = {"greedy": Sampling(temperature=0), "top_p 0.9": Sampling(top_p=0.9)}


def timed(work, device):
    runtime = torch.get_device_module(device)
    runtime.synchronize()
    started_at = time.perf_counter()
    work()
    runtime.synchronize()
    return time.perf_counter() - started_at


def copy_bandwidth(device):
    """Bytes a second, counting those read and those written."""
    source, target = torch.ones(
        2, 2**31 if device.type == "cuda" else 2**20, dtype=torch.int8, device=device
    )
    return 2 * len(source) / min(timed(lambda: target.copy_(source), device) for _ in range(10))


def transformers_rate(model, prompts, num_steps):
    """The difference between a long and a short run leaves out the prompt's time."""
    ids = torch.tensor(prompts, device=model.device)

    def duration(count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        return timed(lambda: model.generate(ids, **lengths, **options), model.device)

    duration(1 + num_steps)
    return len(prompts) * num_steps / (duration(1 + num_steps) - duration(1))


def engine_rate(runner, device, prompts, num_steps, sampling):
    """The whole step loop, from when every sequence is decoding. Nothing is drafted."""
    rig = scenarios.rig_for(runner, speculates=False, caches=False)
    attempt_ids = [rig.add(prompt_ids, 4096, sampling=sampling) for prompt_ids in prompts]
    while not all(rig.outputs[each] or rig.failures for each in attempt_ids):
        rig.step()

    def decode():
        for _ in range(num_steps):
            rig.step()

    duration = statistics.median(timed(decode, device) for _ in range(3))
    assert not rig.failures
    assert (rig.report.num_running, rig.report.num_preemptions) == (len(prompts), 0)
    return len(prompts) * num_steps / duration


def run(
    folder, device, shape, dtype, batches=(1, 8, 64), prompt_tokens=256, num_steps=64, **options
):
    torch.manual_seed(0)
    bandwidth = copy_bandwidth(device)
    prompts = [random_tokens(prompt_tokens, seed) for seed in range(max(batches))]
    with device:
        config = transformers.LlamaConfig(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # A step reads every weight but the embedding table.
    step_bytes = (
        sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    )
    with torch.inference_mode():
        expected = model(torch.tensor(prompts[:1], device=device)).logits[0].float()
    theirs = {batch: transformers_rate(model, prompts[:batch], num_steps) for batch in batches}
    model.save_pretrained(folder)
    del model
    gc.collect()
    torch.get_device_module(device).empty_cache()

    runner = scenarios.load_on(choose_cuda, device, folder, **options)
    error = float((logits_of(runner, prompts[0]) - expected).norm() / expected.norm())
    print(runner.traits.arithmetic)
    print(f"Logits differ from transformers' by {error:.3f} of their norm")
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s; a step reads {step_bytes / 1e9:.2f} GB")
    print(f"Tokens a second after {prompt_tokens} of prompt; the aim is {AIM:.0%} at batch 1")
    print(
        "batch", *(f"{name:>13}" for name in (*SAMPLINGS, "transformers", "limit", "greedy/limit"))
    )
    for batch in batches:
        ours = [
            engine_rate(runner, device, prompts[:batch], num_steps, sampling)
            for sampling in SAMPLINGS.values()
        ]
        limit = batch * bandwidth / step_bytes
        rates = (f"{rate:13.1f}" for rate in (*ours, theirs[batch], limit))
        print(f"{batch:5}", *rates, f"{ours[0] / limit:13.0%}")
    assert "by torch" not in runner.traits.arithmetic
    # Both sides round to 16 bits after every operation. Unrelated logits would differ by 1.4.
    assert error < 0.15


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run(Path(name), torch.device("cuda"), LLAMA_8B, torch.bfloat16)
