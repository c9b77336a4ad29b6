"""The npu backend without a model, for the tests of single operations."""

import torch

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from tests.architectures import write_model

CPU = torch.device("cpu")
HALF_TYPES = [torch.float16, torch.bfloat16]


def geometry_of(dtype, **fields):
    return Geometry(layers=(), weight_dtype=dtype, context_length=8, max_step_tokens=8, **fields)


def fused_backend(device, dtype=torch.float16, fallbacks=frozenset()):
    from stanchion_worker.backends.npu.backend import NpuBackend

    backend = NpuBackend(geometry_of(dtype), device, fallbacks)
    backend._captures_graphs = True
    return backend


def reference_backend():
    return PortableBackend(geometry_of(torch.float32), CPU)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.cpu().float() - expected).abs().max() / expected.abs().max())


def watch(monkeypatch, *names):
    """The names of these torch-npu operations as they are called, on a card too."""
    import torch_npu

    seen = []

    def watched(name, operation):
        def call(*args, **kwargs):
            seen.append(name)
            return operation(*args, **kwargs)

        return call

    for name in names:
        monkeypatch.setattr(torch_npu, name, watched(name, getattr(torch_npu, name)))
    return seen


def write_deepseek(folder, **changes):
    """DeepSeek-V3 with its own latents and heads, which are all that the fused attention takes."""
    sizes = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "n_routed_experts": 16,
        "moe_intermediate_size": 64,
    }
    return write_model(folder, "deepseek_v3", **sizes | changes)
