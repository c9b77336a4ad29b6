"""The operations of torch-npu that the backend calls, on a CPU, from their documented meaning.

Each asserts the limits documented for Atlas A2 and A3, taking the stricter where documents differ.
`make check-npu-schemas` compares these signatures with a real wheel's.
"""

from collections import Counter
from itertools import pairwise

import torch

__version__ = "stand-in"

calls = Counter()

_HALF_TYPES = (torch.float16, torch.bfloat16)
_FLOAT_TYPES = (*_HALF_TYPES, torch.float32)
_CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def npu_rms_norm(self, gamma, epsilon=1e-6):
    calls["npu_rms_norm"] += 1
    assert self.dtype in _FLOAT_TYPES
    assert gamma.dtype == self.dtype
    assert 2 <= self.dim() <= 8
    assert self.numel()
    assert gamma.shape == self.shape[-1:]
    rstd = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self * rstd * gamma).to(self.dtype), rstd


def npu_swiglu(self, dim=-1):
    calls["npu_swiglu"] += 1
    assert self.dtype in _FLOAT_TYPES
    assert self.is_contiguous()
    assert self.numel()
    assert self.shape[dim] % 2 == 0
    gate, up = self.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


def npu_dynamic_quant(input):
    calls["npu_dynamic_quant"] += 1
    assert input.dtype in _HALF_TYPES
    assert input.dim() >= 2
    assert input.numel()
    scale = input.float().abs().amax(-1) / 127
    return (input / scale[..., None]).round().to(torch.int8), scale


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, output_dtype=None):
    calls["npu_quant_matmul"] += 1
    (num_rows, _), (_, num_outputs) = x1.shape, x2.shape
    assert x1.dtype == x2.dtype == torch.int8
    assert x1.numel()
    assert max(x2.shape) <= 65535
    assert output_dtype in _HALF_TYPES  # left out, it would be int8
    assert scale.dtype == pertoken_scale.dtype == torch.float32
    assert scale.shape in ((num_outputs,), (1,))
    assert pertoken_scale.shape == (num_rows,)
    return (x1.double() @ x2.double() * scale * pertoken_scale[:, None]).to(output_dtype)


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    calls["npu_rotary_mul"] += 1
    batch, tokens, heads, size = self.shape
    assert rotary_mode == "half"
    assert self.dtype in _FLOAT_TYPES
    assert self.dtype == r1.dtype == r2.dtype
    assert size % 2 == 0
    assert size < 896
    assert max(batch, heads) < 1000
    assert r1.shape == r2.shape == (1, tokens, 1, size)
    assert max(r1.abs().max(), r2.abs().max()) <= 1
    low, high = self.float().chunk(2, -1)
    return (r1 * self.float() + r2 * torch.cat([-high, low], -1)).to(self.dtype)


def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    calls["npu_scatter_pa_kv_cache"] += 1
    assert cache_mode == "Norm"
    assert slot_mapping.dtype in (torch.int32, torch.int64)
    slots = slot_mapping.tolist()
    assert len(set(slots)) == len(slots) > 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        num_blocks, block_size, *head_shape = cache.shape
        assert new.shape == (len(slots), *head_shape)
        assert new.dim() == 3
        assert new.dtype == cache.dtype
        assert new.is_contiguous()
        assert cache.is_contiguous()
        assert all(0 <= slot < num_blocks * block_size for slot in slots)
        cache.flatten(0, 1)[slots] = new


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    calls["npu_fused_infer_attention_score"] += 1
    num_tokens, _, size = query.shape
    num_kv_heads = num_key_value_heads or num_heads
    assert (input_layout, sparse_mode, block_size) == ("TND", 3, 128)
    assert query.dtype in _HALF_TYPES
    assert query.dtype == key.dtype == value.dtype
    assert all(each.is_contiguous() for each in (query, key, value))
    assert query.shape[1] == num_heads
    assert size in (128, 192)
    assert num_heads % num_kv_heads == 0
    assert num_heads // num_kv_heads <= 64
    assert num_kv_heads * size <= 65535
    assert key.shape == value.shape == (len(key), block_size, num_kv_heads * size)
    assert atten_mask.dtype in (torch.int8, torch.uint8, torch.bool)
    assert torch.equal(atten_mask.to(torch.int8).view(torch.int64), _CAUSAL_MASK.view(torch.int64))

    assert type(actual_seq_lengths) is type(actual_seq_lengths_kv) is list
    assert len(block_table) == len(actual_seq_lengths) == len(actual_seq_lengths_kv) <= 4096
    assert actual_seq_lengths[-1] == num_tokens
    assert block_table.dtype == torch.int32
    assert 0 <= block_table.min() <= block_table.max() < len(key)
    widths = [-(-length // block_size) for length in actual_seq_lengths_kv]
    assert max(widths) <= block_table.shape[1]
    assert sum(widths) <= len(key)

    outputs = []
    for index, (first, end) in enumerate(pairwise([0, *actual_seq_lengths])):
        length, blocks = actual_seq_lengths_kv[index], block_table[index, : widths[index]]
        assert 0 < end - first <= length
        keys, values = (
            cache[blocks].view(-1, num_kv_heads, size)[:length].float() for cache in (key, value)
        )
        queries = query[first:end].float().unflatten(1, (num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
        is_hidden = torch.ones(end - first, length, dtype=torch.bool).triu(length - end + first + 1)
        weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2))
    return torch.cat(outputs).to(query.dtype), torch.empty(0)
