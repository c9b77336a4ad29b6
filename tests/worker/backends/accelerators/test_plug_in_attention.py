"""A plug-in's own attention is kept from what `AcceleratorBackend` never told it of."""

from dataclasses import replace

import pytest
import torch

from stanchion_worker.backends.accelerator import AcceleratorBackend
from stanchion_worker.backends.base import Geometry
from stanchion_worker.operations import AttentionSpec, Sharpening
from stanchion_worker.plan import Window


class PlugIn(AcceleratorBackend):
    kernels = frozenset({"attention"})

    def _library(self):
        return "a plug-in"


@pytest.mark.parametrize(
    ("change", "build", "is_own"),
    [
        ({"custom_scale": 0.5}, lambda ops: ops.attention(0), True),
        ({"score_cap": 30.0}, lambda ops: ops.attention(0), False),
        ({"window": Window(4)}, lambda ops: ops.attention(0), False),
        ({"rope_gain": 1.2}, lambda ops: ops.attention(0), False),
        ({"rope_frequencies": (1.0,) * 32}, lambda ops: ops.attention(0), False),
        ({"sharpening": Sharpening(0.1, 2)}, lambda ops: ops.attention(0), False),
        ({}, lambda ops: ops.attention(0, torch.zeros(1)), False),
        ({}, lambda ops: [ops.attention(0), ops.shared_attention(0)], False),
    ],
)
def test_it_serves_only_plain_layers(stand_in_device, change, build, is_own):
    plain = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=128, rope_frequencies=(1.0,) * 64)
    sizes = {"context_length": 8, "max_step_tokens": 8}
    geometry = Geometry(layers=(replace(plain, **change),), weight_dtype=torch.float16, **sizes)
    build(backend := PlugIn(geometry, stand_in_device, set()))
    assert ("attention" in backend._in_use) == is_own
    assert backend.arithmetic.count("attention by torch") == (not is_own)
