"""A pool in planes: each tensor's pages are its own, and real models' blocks are filled well."""

import pytest
import torch

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.shared_pool import planar_pool
from stanchion_worker.plan import Window
from tests.worker.backends.accelerators.npu_attention_models import heads

LOCAL = Window(1024)
MODELS = {
    "Llama-3.1-8B": [heads(128, 32, 8)] * 32,
    "gpt-oss-20b": [heads(64, 64, 8, window=LOCAL), heads(64, 64, 8)] * 12,
    "Gemma 3 27B": [heads(128, 32, 16, window=LOCAL)] * 52 + [heads(128, 32, 16)] * 10,
    "Gemma 3 4B": [heads(256, 8, 4, window=LOCAL)] * 29 + [heads(256, 8, 4)] * 5,
    "Llama 4 Scout": [heads(128, 40, 8, window=LOCAL)] * 36 + [heads(128, 40, 8)] * 12,
}


def groups_of(layers):
    sizes = {"block_size": 128, "context_length": 8, "max_step_tokens": 8}
    return Geometry(layers=tuple(layers), weight_dtype=torch.bfloat16, **sizes).groups


@pytest.mark.parametrize("name", MODELS)
def test_planes_add_little_to_a_block(npu, name):
    from stanchion_worker.backends.npu.planes import cut_planes

    groups = groups_of(MODELS[name])
    needed = max(
        x.block_size * len(x.layers) * 2 * x.attention.cached_values_per_token for x in groups
    )
    planes = cut_planes(groups, 0)
    assert needed <= planes.block_bytes <= 1.05 * needed
    assert planes.count >= 10  # of up to 4 GiB each


def test_a_block_of_one_tensor_overlaps_no_other(npu):
    from stanchion_worker.backends.npu.planes import cut_planes, place

    groups = groups_of([heads(16, 2, 2, window=LOCAL)] * 7 + [heads(48, 1, 1)] * 2)
    planes = cut_planes(groups, 0)
    pool = planar_pool(3, planes.count, planes.size, torch.device("cpu"))
    for group in groups:
        tensors, stride = place(group, pool.zero_(), torch.int16)
        assert len({tensor.shape for tensor in tensors}) == 1
        for tensor in tensors:
            assert tensor.is_contiguous()
            tensor[2 * stride :][: group.block_size // 128] += 1
        counts, width = pool.view(torch.int16).flatten(1), group.attention.cached_values_per_token
        assert counts.max() == 1
        assert counts.sum(1).tolist() == [0, 0, group.block_size * len(group.layers) * width]
