"""The engine's speed on an accelerator with random weights, beside its memory's limit."""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from msgspec.structs import replace

from benchmarks.random_models import MODELS, ON_DEVICE
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import choose_cuda, choose_npu, find_device
from tests.harness import builders
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.stepping import random_tokens
from tests.worker.rig import Rig

GREEDY, PLAIN, TOP_P = Sampling(temperature=0), Sampling(), Sampling(top_p=0.9)
DECODING = {"1": (1, GREEDY), "8": (8, PLAIN), "64": (64, PLAIN), "64, top_p": (64, TOP_P)}
SHORT_PROMPT, LONG_PROMPT = 256, 8192
STEP_TOKENS = 2048
CHOOSERS = {"cuda": choose_cuda, "npu": choose_npu}


def timed(work):
    torch.accelerator.synchronize()
    started_at = time.perf_counter()
    work()
    torch.accelerator.synchronize()
    return time.perf_counter() - started_at


def describe(kind):
    """Its name, and a copy's bytes a second, counting those read and those written."""
    device = find_device(kind)
    source, target = torch.ones(2, 2**31, dtype=torch.int8, device=device)
    duration = min(timed(lambda: target.copy_(source)) for _ in range(10))
    return torch.get_device_module(device).get_device_name(), 2 * len(source) / duration


def engine_with(runner, batch, prompt_tokens, sampling):
    """Nothing is drafted or cached, and no token ends an answer."""
    size, length = runner.traits.vocab_size, runner.traits.context_length
    options = {"speculates": False, "caches": False, "assets": endless_assets(size)}
    rig = Rig(runner=runner, step_tokens=STEP_TOKENS, context_length=length, **options)
    for seed in range(batch):
        rig.add(
            random_tokens(prompt_tokens, seed, size), 4096, sampling=replace(sampling, seed=seed)
        )
    return rig


@cache
def endless_assets(vocab_size):
    return replace(builders.assets(vocab_size, vocab_size), eos_token_ids=())


def read_prompts(rig, batch):
    while len(rig.outputs) < batch:
        rig.step()
        assert not rig.failures, rig.failures


def prompt_rate(runner):
    rigs = (engine_with(runner, 1, LONG_PROMPT, GREEDY) for _ in range(2))
    return LONG_PROMPT / min(timed(partial(read_prompts, rig, 1)) for rig in rigs)


def decoding_rate(runner, batch, sampling, num_steps):
    read_prompts(rig := engine_with(runner, batch, SHORT_PROMPT, sampling), batch)

    def decode():
        for _ in range(num_steps):
            rig.step()

    duration = statistics.median(timed(decode) for _ in range(3))
    assert not rig.failures, rig.failures
    assert (rig.report.num_running, rig.report.num_preemptions) == (batch, 0)
    return batch * num_steps / duration


def load(model, kind):
    with tempfile.TemporaryDirectory() as name:
        folder = model.write(Path(name), device := find_device(kind))
        return scenarios.load_on(CHOOSERS[kind], device, folder, max_step_tokens=STEP_TOKENS)


def measure(model, kind, bandwidth, num_steps):
    runner = load(model, kind)
    assert "by torch" not in runner.traits.arithmetic, runner.traits.arithmetic
    rates = [decoding_rate(runner, *each, num_steps) for each in DECODING.values()]
    share = rates[0] * model.token_bytes / bandwidth
    return [*(f"{rate:.0f}" for rate in (prompt_rate(runner), *rates)), f"{share:.0%}"]


def in_own_process(work, *arguments):
    """So that all of the device's memory is free again afterwards."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return pool.submit(work, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--device", choices=CHOOSERS, default="cuda")
    parser.add_argument("--steps", type=int, default=32, help="in each of three timings")
    arguments = parser.parse_args()
    kind = arguments.device
    device_name, bandwidth = in_own_process(describe, kind)
    print(f"{device_name}, where a copy moves {bandwidth / 1e9:.0f} GB/s")
    print(f"Tokens a second in a prompt of {LONG_PROMPT}, and by batch after {SHORT_PROMPT}")
    print(" " * 18, *(f"{x:>10}" for x in ("prompt", *DECODING, "1 / limit")))
    for name in arguments.models or ON_DEVICE[kind]:
        figures = in_own_process(measure, MODELS[name], kind, bandwidth, arguments.steps)
        print(f"{name:18}", *(f"{each:>10}" for each in figures))


if __name__ == "__main__":
    main()
