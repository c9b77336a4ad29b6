"""The paged cache, and attention."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.worker.backends.accelerators.torch_npu_stand_in.registry import HALF_TYPES, operation

_CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
_UNLIMITED = 2**31 - 1
# Beyond the documented 128 and 192, these are what vllm-ascend serves with paged TND.
HEAD_SIZES = (*range(16, 257, 16),)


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
        assert cache.shape[:2] == key_cache.shape[:2]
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
    query_rope=None,
    key_rope=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    softmax_lse_flag=False,
):
    return _attend(SimpleNamespace(**locals(), learnable_sink=None))


@operation
def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    block_table=None,
    learnable_sink=None,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    sparse_mode=0,
    block_size=0,
):
    call = SimpleNamespace(**locals(), num_heads=num_query_heads, scale=softmax_scale)
    call.actual_seq_lengths, call.actual_seq_lengths_kv = actual_seq_qlen, actual_seq_kvlen
    call.softmax_lse_flag = False
    return _attend(call)


@operation
def npu_attention_update(lse, local_out, update_type):
    assert update_type in (0, 1)
    assert 1 <= len(lse) == len(local_out) <= 16
    for totals, output in zip(lse, local_out, strict=True):
        assert totals.dtype == output.dtype == torch.float32
        assert (totals.shape, output.shape) == (local_out[0].shape[:1], local_out[0].shape)
        assert output.dim() == 2
        assert output.shape[1] % 8 == 0
        assert output.shape[1] <= 512
    stacked = torch.stack(list(lse))
    merged = (stacked.softmax(0)[..., None] * torch.stack(list(local_out))).sum(0)
    return merged, stacked.logsumexp(0) if update_type else torch.empty(0)


def _attend(call):
    call.num_key_value_heads = call.num_key_value_heads or call.num_heads
    _check_tensors(call)
    queries, ends = call.query, call.actual_seq_lengths
    if call.query_rope is not None:
        queries = torch.cat([queries, call.query_rope], dim=-1)
    if call.input_layout == "BNSD_NBSD":
        assert (queries.shape[2], ends) == (1, None)
        queries, ends = queries[:, :, 0], list(range(1, len(queries) + 1))
    assert type(ends) is type(call.actual_seq_lengths_kv) is list
    assert len(ends) == len(call.actual_seq_lengths_kv) <= 4096
    assert queries.shape[:2] == (ends[-1], call.num_heads)
    longest = max(end - first for first, end in pairwise([0, *ends]))
    if call.query.shape[-1] == 512:
        _check_latents(call, longest)
    else:
        _check_heads(call)
    contexts = _unpaged(call) if call.block_table is None else _paged(call)
    results = [
        _mix(call, queries[first:end], *context)
        for (first, end), context in zip(pairwise([0, *ends]), contexts, strict=True)
    ]
    output, totals = (torch.cat(each) for each in zip(*results, strict=True))
    if call.input_layout != "TND":
        output = output.transpose(0, 1).contiguous()
    if call.input_layout == "BNSD_NBSD":
        output = output[:, :, None]
    return output.to(call.query.dtype), totals if call.softmax_lse_flag else torch.zeros(1)


def _check_tensors(call):
    assert call.query.dtype in HALF_TYPES
    assert (call.query_rope is None) == (call.key_rope is None)
    for tensor in (call.query, call.key, call.value, call.query_rope, call.key_rope):
        if tensor is not None:
            assert tensor.dtype == call.query.dtype
            assert tensor.is_contiguous()
            assert 0 < tensor.numel() < 2**31
    assert call.key.shape == call.value.shape
    if call.query_rope is not None:
        assert call.query_rope.shape == (*call.query.shape[:-1], 64)
        assert call.key_rope.shape == (*call.key.shape[:-1], 64)
    assert call.sparse_mode in (0, 3, 4)
    assert (call.atten_mask is None) == (call.sparse_mode == 0)
    if call.atten_mask is not None:
        assert call.atten_mask.dtype in (torch.int8, torch.uint8, torch.bool)
        assert torch.equal(*(x.view(torch.int64) for x in (call.atten_mask, _CAUSAL_MASK)))


def _check_latents(call, longest):
    assert call.input_layout in ("BNSD_NBSD", "TND_NTD")
    assert call.num_heads in (1, 2, 4, 8, 16, 32, 64, 128)
    assert longest <= 16
    assert call.sparse_mode == (0 if longest == 1 else 3)
    assert call.query_rope is not None
    assert call.learnable_sink is None
    assert call.key.shape[1:] == (call.num_key_value_heads, call.block_size, 512) == (1, 128, 512)


def _check_heads(call):
    size, num_kv_heads = call.query.shape[2], call.num_key_value_heads
    assert call.input_layout == "TND"
    assert call.num_heads <= 256
    assert call.num_heads % num_kv_heads == 0
    assert call.num_heads // num_kv_heads <= 64
    if call.block_table is None:
        assert (size, call.query.dtype) == (128, torch.bfloat16)
        assert call.key.shape[1:] == (num_kv_heads, size)
    else:
        assert size in HEAD_SIZES
        assert call.query_rope is None
        assert call.key.shape[1:] == (call.block_size, num_kv_heads * size)
        assert num_kv_heads * size <= 65535
    if call.learnable_sink is not None:
        assert call.learnable_sink.dtype == call.query.dtype == torch.bfloat16
        assert call.learnable_sink.shape == (call.num_heads,)
        assert size <= 128


def _unpaged(call):
    assert call.actual_seq_lengths_kv[-1] == len(call.key)
    keys = call.key if call.key_rope is None else torch.cat([call.key, call.key_rope], dim=-1)
    for first, end in pairwise([0, *call.actual_seq_lengths_kv]):
        yield keys[first:end], call.value[first:end], end - first


def _paged(call):
    """Whole pages: nothing promises that their other slots are left unread."""
    table, lengths = call.block_table, call.actual_seq_lengths_kv
    widths = [-(-length // call.block_size) for length in lengths]
    assert call.block_size == 128
    assert table.dtype == torch.int32
    assert table.is_contiguous()
    assert len(table) == len(lengths)
    assert 0 <= table.min() <= table.max() < len(call.key)
    assert max(widths) <= table.shape[1]
    assert sum(widths) <= len(call.key)
    for row, width, length in zip(table, widths, lengths, strict=True):
        keys, values, *ropes = (
            cache[row[:width]].view(width * call.block_size, call.num_key_value_heads, -1)
            for cache in (call.key, call.value, call.key_rope)
            if cache is not None
        )
        yield torch.cat([keys, *ropes], dim=-1), values, length


def _mix(call, queries, keys, values, length):
    """The results, `[rows, heads, size]`, and the log-sum-exps, `[rows, heads, 1]`."""
    assert 0 < len(queries) <= (length if call.sparse_mode else _UNLIMITED)
    grouped = queries.float().unflatten(1, (call.num_key_value_heads, -1))
    scores = torch.einsum("qhgd,khd->qhgk", grouped, keys.float()) * call.scale
    places = torch.arange(len(keys))
    ahead = places - torch.arange(length - len(queries), length)[:, None]
    is_visible = (places < length).expand_as(ahead)
    if call.sparse_mode == 3:
        is_visible = is_visible & (ahead <= 0)
    if call.sparse_mode == 4:
        is_visible = is_visible & (-call.pre_tokens <= ahead) & (ahead <= call.next_tokens)
    scores = scores.masked_fill(~is_visible[:, None, None], -torch.inf)
    totals = scores.logsumexp(-1, keepdim=True)
    if call.learnable_sink is not None:
        totals = totals.logaddexp(call.learnable_sink.float().view(totals.shape[1:]))
    mixed = torch.einsum("qhgk,khd->qhgd", (scores - totals).exp(), values.float())
    return mixed.flatten(1, 2), totals.flatten(1, 2)
