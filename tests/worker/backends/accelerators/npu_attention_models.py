"""Models of attention layers alone, whose results side by side are their logits."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.models.spec import ModelSpec
from stanchion_worker.operations import AttentionSpec, Convolution
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators.npu_parts import CPU, noise

VOCAB_SIZE = 500
TOLERANCES = {torch.float16: 0.004, torch.bfloat16: 0.03}
_CHANNELS, _TAPS = 24, 4


def heads(size=64, num_heads=4, num_kv_heads=2, rotated=None, **fields):
    pairs = (size if rotated is None else rotated) // 2
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=size,
        rope_frequencies=tuple(10_000 ** (-index / pairs) for index in range(pairs)),
        **fields,
    )


def latents(num_heads=2, **fields):
    return heads(576, num_heads, 1, 64, latent_size=512, custom_scale=192**-0.5, **fields)


def load_pair(
    device, layers, dtype=torch.bfloat16, *, traits=(), head_size=128, choose=choose_npu, **options
):
    """On an accelerator, and on the portable one in float32.

    `traits` may have "sinks", "shared" for layers that are attended to twice, and "state".
    """
    spec = ModelSpec(
        layers=tuple(layers),
        states=((_TAPS - 1) * _CHANNELS,) if "state" in traits else (),
        weight_dtype=dtype,
        vocab_size=VOCAB_SIZE,
        context_length=2048,
        num_weights={},
        multiplications_per_token=1,
        is_static=True,
        operations={"attention", *(["attention_sinks"] if "sinks" in traits else [])},
        build=partial(_build, layers, dtype, traits, head_size),
    )
    defaults = {"kv_cache_bytes": 2**24, "max_step_tokens": 320, "enforce_eager": True}
    given = RunnerOptions(folder=Path(), **defaults | options)
    plain = replace(given, block_size=128, kv_cache_dtype="auto", kv_cache_bytes=2**26)
    return (
        ModelRunner(*choose(given, device), spec),
        ModelRunner(plain, partial(PortableBackend, device=CPU), spec),
    )


def _build(layers, dtype, traits, head_size, ops):
    seeds = iter(range(1000))

    def random(*shape):
        return noise(*shape, seed=next(seeds)).to(dtype)

    def fed(apply, *widths):
        tables = [ops.embedding(Floats(random(VOCAB_SIZE, width))) for width in widths]
        return lambda: apply(*(embed() for embed in tables))

    parts = []
    for index, spec in enumerate(layers):
        if spec.latent_size:
            matrices = (random(spec.num_heads, head_size, 512) / 16 for _ in ("keys", "values"))
            attend = ops.latent_attention(index, *matrices)
            parts.append(fed(attend, spec.num_heads * (head_size + 64), 576))
            continue
        if spec.cross_length:
            parts.append(fed(ops.shared_attention(index), spec.num_heads * spec.head_size))
            continue
        sinks = random(spec.num_heads) + 2 if "sinks" in traits else None
        width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size
        parts.append(fed(ops.attention(index, sinks), width))
        if "shared" in traits:
            parts.append(fed(ops.shared_attention(index), spec.num_heads * spec.head_size))
    if "state" in traits:
        convolve = ops.convolution(0, Convolution(weight=random(_CHANNELS, _TAPS).float() / 4))
        parts.append(fed(convolve, _CHANNELS))
    return lambda: ops.logit_rows(torch.cat([part() for part in parts], dim=1))
