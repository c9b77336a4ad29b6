"""The paged cache, and attention."""

from itertools import pairwise

import torch

from tests.worker.backends.accelerators.torch_npu_stand_in.registry import HALF_TYPES, operation

_CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


@operation
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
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


@operation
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
    num_tokens, _, size = query.shape
    num_kv_heads = num_key_value_heads or num_heads
    assert (input_layout, sparse_mode, block_size) == ("TND", 3, 128)
    assert query.dtype in HALF_TYPES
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
