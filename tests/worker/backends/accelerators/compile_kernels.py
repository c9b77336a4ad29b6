"""Compiles the kernels for a GPU that is not here, and prints what was compiled as JSON lines.

It runs the backend's own launches at Llama-3.1-8B's shape, and for a group with the widest heads
and every option. Each launch is stopped after its compile, so types, constants and alignments are
those of a real run.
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

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.operations import AttentionSpec, Projection, Sharpening
from stanchion_worker.plan import Chunk, StepPlan, Window
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators import runtime_stand_in

STEPS = [[1], [1, 3, 17], [16], [1] * 5, [2, 33]]  # the lengths of their chunks


def launch_everything(dtype, cache_type):
    spec = AttentionSpec(num_heads=32, num_kv_heads=8, head_size=128, rope_frequencies=(1.0,) * 64)
    other = replace(
        spec,
        num_heads=8,
        num_kv_heads=4,
        head_size=256,
        rope_gain=1.2,
        score_cap=50.0,
        sharpening=Sharpening(0.1, 8192),
        window=Window(8192, is_fixed=True),
    )
    geometry = Geometry(
        layers=(spec, other),
        weight_dtype=dtype,
        cache_type=cache_type,
        block_size=16,
        context_length=64,
        max_step_tokens=64,
    )
    backend = CudaBackend(geometry, torch.device("cpu"), set())
    embed, attend = backend.embedding(Floats(torch.zeros(1, 48 * 128))), backend.attention(0)
    norm = backend.rms_norm(torch.ones(4096), 1e-5)
    swiglu = backend.swiglu(*[Projection(Floats(torch.zeros(14336, 1)))] * 2)
    other_attend, shared = backend.attention(1, torch.zeros(8)), backend.shared_attention(1)

    def model():
        x = norm(attend(embed()))
        return swiglu(shared(other_attend(x))[:, :1])

    run = backend.prepare(model, 6)
    for lengths in STEPS:
        chunks = [Chunk(0, n, [0, 1, 2], ([3, 4, 5],)) for n in lengths]
        run(StepPlan([0] * sum(lengths), chunks, [], []))


def main(type_name, cache_type, *capabilities):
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
        launch_everything(getattr(torch, type_name), cache_type)
    for kernel in compiled.values():
        facts = {
            "name": kernel.name,
            "capability": kernel.metadata.target.arch,
            "cubin_bytes": len(kernel.asm["cubin"]),
            "shared_bytes": kernel.metadata.shared,
            "uses_tensor_cores": "mma" in kernel.asm["ptx"],
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
