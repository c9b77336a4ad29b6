from pathlib import Path

import pytest
import torch

from stanchion_worker.weights.source import Entry, Source


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("model.layers.0.mlp.gate", torch.bfloat16),
        ("model.layers.0.mlp.router", torch.bfloat16),
        ("model.layers.0.block_sparse_moe.router.layer", torch.bfloat16),
        ("model.visual.blocks.0.attn.qkv", torch.bfloat16),
        ("model.language_model.visual.blocks.0.attn.qkv", torch.bfloat16),
        ("mtp.layers.0.mlp.up_proj", torch.bfloat16),
        ("model.layers.0.mlp.gate_proj", torch.float32),
    ],
)
def test_a_float32_matrix_widens_the_model_unless_it_is_a_routers_or_unused(module, expected):
    types = {"lm_head.weight": "BF16", f"{module}.weight": "F32"}
    entries = {name: Entry(kind, (2, 2), torch.Tensor) for name, kind in types.items()}
    assert Source(Path(), entries).float_type() == expected
