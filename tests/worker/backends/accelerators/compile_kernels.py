"""Compiles the kernels for a GPU that is not here, and prints what was compiled as JSON lines.

It runs the backend's own launches at the shapes of real models. Each launch is stopped after its
compile, so types, constants and alignments are those of a real run.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.operations import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    FeedForward,
    Indexer,
    Projection,
    Router,
    Sharpening,
    StateSpace,
)
from stanchion_worker.plan import Chunk, Draw, StepPlan, Window
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators import runtime_stand_in
from tests.worker.weights.random_codes import random_quantised

STEPS = [[1], [1, 3, 17], [16], [1] * 5, [2, 33]]  # the lengths of their chunks


SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # for one program
PLAIN = AttentionSpec(num_heads=32, num_kv_heads=8, head_size=128, rope_frequencies=(1.0,) * 64)
LATENT = AttentionSpec(
    num_heads=128, num_kv_heads=1, head_size=576, latent_size=512, rope_frequencies=(1.0,) * 32
)


def backend_for(dtype, *layers, **fields):
    sizes = {"block_size": 16, "context_length": 64, "max_step_tokens": 64}
    geometry = Geometry(layers=layers, weight_dtype=dtype, **sizes | fields)
    return CudaBackend(geometry, torch.device("cpu"), set())


def run_steps(backend, model):
    run = backend.prepare(model, 6)
    for lengths in STEPS:
        chunks = [Chunk(0, n, [0, 1, 2], ([3, 4, 5],)) for n in lengths]
        run(StepPlan([0] * sum(lengths), chunks, [], []))


def zeros(backend, width):
    return backend.embedding(Floats(torch.zeros(1, width)))


def attention(dtype, cache_type="auto"):
    """Llama-3.1-8B's, and a group with wider heads and every option."""
    other = replace(
        PLAIN,
        num_heads=8,
        num_kv_heads=4,
        head_size=256,
        rope_gain=1.2,
        score_cap=50.0,
        sharpening=Sharpening(0.1, 8192),
        window=Window(8192, is_fixed=True),
        rope_axes=(0, 1) * 32,
        sees_ahead=True,
    )
    backend = backend_for(dtype, PLAIN, other, cache_type=cache_type)
    embed, attend = zeros(backend, 48 * 128), backend.attention(0)
    norm, activate = backend.rms_norm(torch.ones(4096), 1e-5), backend.activation("silu", True)
    other_attend, shared = backend.attention(1, torch.zeros(8)), backend.shared_attention(1)
    run_steps(backend, lambda: activate(shared(other_attend(norm(attend(embed()))))))


def rounded_attention(dtype):
    attention(dtype, "fp8")


def heads_of_256(dtype, cache_type="auto"):
    """Qwen3.5-9B's."""
    spec = replace(PLAIN, num_heads=16, num_kv_heads=4, head_size=256)
    backend = backend_for(dtype, spec, cache_type=cache_type)
    embed, attend = zeros(backend, 24 * 256), backend.attention(0)
    run_steps(backend, lambda: attend(embed()))


def float32_cache(dtype):
    for part in (heads_of_256, widest_heads, indexed_latents):
        part(dtype, "float32")


def widest_heads(dtype, cache_type="auto"):
    """DeepSeek-V3's latents, and Gemma 4's global layers."""
    wide = replace(PLAIN, num_kv_heads=4, head_size=512)
    backend = backend_for(dtype, LATENT, wide, cache_type=cache_type)
    attend, other = backend.latent_attention(0, *torch.zeros(2, 128, 1, 512)), backend.attention(1)
    queries, latents, heads = (zeros(backend, x) for x in (128 * 65, 576, 40 * 512))
    run_steps(backend, lambda: attend(queries(), latents()) + other(heads())[:, :1])


def rounded_widest_heads(dtype):
    widest_heads(dtype, "fp8")


def indexed_latents(dtype, cache_type="auto"):
    """DeepSeek-V3.2's."""
    spec = replace(LATENT, indexer=Indexer(64, 128, 2048))
    backend = backend_for(dtype, spec, cache_type=cache_type, context_length=163_840)
    attend = backend.latent_attention(0, *torch.zeros(2, 128, 1, 512))
    inputs = [zeros(backend, width) for width in (128 * 65, 576, 64 * 128, 128, 64)]
    run_steps(backend, lambda: attend(*(embed() for embed in inputs)))


def rounded_indexed_latents(dtype):
    indexed_latents(dtype, "fp8")


def recurrences(dtype):
    sizes = {"key_size": 128, "rates": torch.ones(32), "step_bias": torch.ones(32)}
    rule = DeltaRule(num_key_heads=16, value_size=128, **sizes)
    space = StateSpace(num_groups=8, value_size=64, skips=torch.ones(32), **sizes)
    backend = backend_for(dtype, PLAIN, states=(rule.state_size,) * 3)
    convolve = backend.convolution(0, Convolution(weight=torch.ones(8192, 4), activation="silu"))
    first, second = backend.delta_rule(1, rule), backend.state_space(2, space)
    embed = zeros(backend, 8256)
    run_steps(backend, lambda: second(first(convolve(embed()))))


def products(dtype, names=("Q4_K",)):
    backend = backend_for(dtype)
    for name in names:
        weight = random_quantised(name, 64, 2048) if name else Floats(torch.zeros(64, 2048))
        product = backend.linear(Projection(weight))
        for num_rows in (1, 2, 5, 16, 32, 64, 128, 1024):
            product(torch.zeros(num_rows, 2048, dtype=dtype))


def every_code(dtype):
    products(dtype, (None, "Q6_K", "Q5_K", "Q8_0", "IQ4_XS", "MXFP4", "NVFP4", "FP8-128"))


def experts(dtype, held=range(256)):
    """With DeepSeek-V3's router."""
    router = Router(weight=torch.zeros(256, 256), num_chosen=8, num_groups=8, num_chosen_groups=4)
    expert = FeedForward(*[Projection(Floats(torch.zeros(256, 256)))] * 3)
    router = replace(router, is_sigmoid=True, held=held)
    mixture = backend_for(dtype).experts(router, [expert] * len(held))
    for num_rows in (1, 2, 16, 512, 1024, 2048, 4096):
        mixture(torch.zeros(num_rows, 256, dtype=dtype))


def held_experts(dtype):
    experts(dtype, range(32, 48))


def sampling(dtype):
    backend = backend_for(dtype)
    for count, settings in ((1, Sampling(temperature=0)), (3, Sampling(top_p=0.5))):
        backend.sample(torch.zeros(count, 128_256), [Draw(0, settings)] * count)


def main(part, type_name, *capabilities):
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel

    patches = pytest.MonkeyPatch()
    patches.setattr(runtime_stand_in, "NUM_PROCESSORS", 132)
    patches.setattr(JITFunction, "run", compile_only)
    runtime_stand_in.install(patches)
    for capability in map(int, capabilities):
        driver = SimpleNamespace(
            get_current_device=lambda index=capability: index,
            get_current_stream=lambda _: 0,
            get_current_target=lambda arch=capability: GPUTarget("cuda", arch, 32),
        )
        triton.runtime.driver.set_active(driver)
        patches.setattr(runtime_stand_in, "SHARED_BYTES", SHARED_BYTES[capability])
        globals()[part](getattr(torch, type_name))
    for kernel in compiled.values():
        capability = kernel.metadata.target.arch
        facts = {
            "name": kernel.name,
            "capability": capability,
            "cubin_bytes": len(kernel.asm["cubin"]),
            "spare_shared_bytes": SHARED_BYTES[capability] - kernel.metadata.shared,
            "flushes_subnormals": ".ftz" in kernel.asm["ptx"],
            "uses_tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
