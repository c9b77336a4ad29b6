"""Routing, and grouped products. What an operation leaves unwritten holds NaN, or the like."""

import torch

from tests.worker.backends.accelerators.torch_npu_stand_in.products import (
    biased,
    rounded_rows,
    unpacked,
    widened,
)
from tests.worker.backends.accelerators.torch_npu_stand_in.registry import (
    FLOAT_TYPES,
    HALF_TYPES,
    operation,
)


@operation
def npu_moe_gating_top_k(
    x,
    k,
    *,
    bias=None,
    k_group=1,
    group_count=1,
    group_select_mode=0,
    norm_type=0,
    routed_scaling_factor=1.0,
    eps=1e-20,
):
    num_rows, num_experts = x.shape
    size, rest = divmod(num_experts, group_count)
    assert x.dtype in FLOAT_TYPES
    assert num_rows
    assert (rest, size > 2) == (0, True)
    assert -(-size // 32) * 32 * group_count <= 2048
    assert 1 <= k_group <= group_count
    assert 1 <= k <= size * k_group
    assert {group_select_mode, norm_type} <= {0, 1}
    assert bias is None or (bias.dtype, bias.shape) == (x.dtype, (num_experts,))

    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    merits = (scores if bias is None else scores + bias).view(num_rows, group_count, size)
    best = merits.sort(descending=True).values[..., : 1 + group_select_mode].sum(2)
    ranks = best.argsort(descending=True, stable=True).argsort()
    merits = merits.masked_fill(ranks[..., None] >= k_group, -torch.inf).flatten(1)
    chosen = merits.argsort(descending=True, stable=True)[:, :k].contiguous()
    gains = scores.gather(1, chosen)
    if norm_type:
        gains = gains / (gains.sum(1, keepdim=True) + eps)
    return (gains * routed_scaling_factor).to(x.dtype), chosen.int(), _padded(scores[:0], num_rows)


@operation
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    quant_mode=-1,
    active_expert_range=[],  # noqa: B006 (the schema's)
):
    first, end = active_expert_range or (0, expert_num)
    total, ids = expert_idx.numel(), expert_idx.flatten()
    assert x.dtype in FLOAT_TYPES
    assert x.numel()
    assert x.dim() == expert_idx.dim() == 2
    assert len(x) == len(expert_idx)
    assert x.is_contiguous()
    assert expert_idx.dtype == torch.int32
    assert active_num in (-1, 0, total)
    assert 0 <= first < end <= expert_num <= 10240
    assert 0 <= ids.min() <= ids.max() < expert_num
    assert (expert_tokens_num_type, expert_tokens_num_flag) == (1, True)
    assert quant_mode in (-1, 1)

    order = ids.argsort(stable=True)
    order = order[(ids[order] >= first) & (ids[order] < end)]
    places = torch.full_like(ids, -1)
    places[order] = torch.arange(len(order), dtype=torch.int32)
    rows, scales = x[order // expert_idx.shape[1]], torch.empty(0)
    if quant_mode == 1:
        rows, scales = rounded_rows(rows)
    counts = ids.bincount(minlength=expert_num)[first:end]
    return _padded(rows, total), places, counts, _padded(scales, total)


@operation
def npu_grouped_matmul(
    x,
    weight,
    *,
    bias=None,
    scale=None,
    antiquant_scale=None,
    antiquant_offset=None,
    per_token_scale=None,
    group_list=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
    output_dtype=None,
):
    """With one tensor in each list. As CANN says, the groups need not cover every row."""
    (x,), (weight,) = x, weight
    bias, scale, code_scale, code_offset, row_scale = map(
        _only, (bias, scale, antiquant_scale, antiquant_offset, per_token_scale)
    )
    assert (split_item in (2, 3), group_type) == (True, 0)
    assert (x.dim(), weight.dim()) == (2, 3)
    assert x.numel()
    assert x.is_contiguous()
    assert weight.is_contiguous()
    assert x.shape[1] == weight.shape[1] < 65536
    assert weight.shape[2] * (8 if weight.dtype == torch.int32 else 1) < 65536
    assert group_list.dtype == torch.int64
    assert group_list.shape == (len(weight),)
    assert len(weight) <= 1024
    assert group_list_type == 0 or (group_list_type == 1 and len(weight) > 1)
    counts = group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))
    assert counts.min() >= 0
    assert counts.sum() <= len(x)
    assert all(len(each) == len(weight) for each in (bias, scale, code_scale) if each is not None)

    if x.dtype == torch.int8:
        assert weight.dtype == torch.int8
        assert bias is code_scale is code_offset is None
        _check_int8_scales(scale, row_scale, output_dtype, len(x), weight.shape[2])
    else:
        assert x.dtype in FLOAT_TYPES
        assert scale is row_scale is None
        assert output_dtype in (None, x.dtype)
        if weight.dtype == x.dtype:
            assert code_scale is code_offset is None
        else:
            _check_code_scales(x, weight, code_scale, code_offset)

    def product(expert, rows):
        if x.dtype == torch.int8:
            sums = x[rows].double() @ weight[expert].double()
            scaled = sums if scale is None else sums * scale[expert] * row_scale[rows, None]
            return scaled.to(output_dtype)
        matrix = weight[expert]
        if code_scale is not None:
            scales, offsets = (torch.atleast_2d(each[expert]) for each in (code_scale, code_offset))
            matrix = widened(unpacked(matrix), scales, offsets, len(matrix) // len(scales), x.dtype)
        return biased(x[rows].float() @ matrix.float(), _at(bias, expert), x.dtype)

    by_expert = torch.arange(int(counts.sum())).split(counts.tolist())
    products = [product(i, rows) for i, rows in enumerate(by_expert) if len(rows) or not i]
    return [_padded(torch.cat(products), len(x))]


@operation
def npu_dequant_swiglu_quant(
    x,
    *,
    weight_scale=None,
    activation_scale=None,
    group_index=None,
    activate_left=False,
    quant_mode=0,
):
    num_rows, width = x.shape
    assert (x.dtype, group_index.dtype, quant_mode) == (torch.int32, torch.int64, 1)
    assert weight_scale.dtype == activation_scale.dtype == torch.float32
    assert weight_scale.shape == (*group_index.shape, width)
    assert activation_scale.shape == (num_rows,)
    assert width % (2 * 64) == 0
    assert width <= 2 * 10496
    assert group_index.min() >= 0
    assert group_index.sum() <= num_rows

    scales = weight_scale.repeat_interleave(group_index, 0)
    left, right = (x[: len(scales)] * scales * activation_scale[: len(scales), None]).chunk(2, 1)
    gates, values = (left, right) if activate_left else (right, left)
    return tuple(_padded(each, num_rows) for each in rounded_rows(gates * gates.sigmoid() * values))


@operation
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    """CANN's document wants each index once. vllm-ascend repeats some, as the backend does."""
    assert permuted_tokens.dtype in FLOAT_TYPES
    assert probs.dtype == permuted_tokens.dtype
    assert permuted_tokens.dim() == probs.dim() == 2
    assert probs.shape[1] <= 512
    assert sorted_indices.dtype == torch.int32
    assert sorted_indices.shape == (probs.numel(),) == permuted_tokens.shape[:1]
    assert 0 <= sorted_indices.min() <= sorted_indices.max() < len(permuted_tokens)
    rows = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return (rows * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _check_int8_scales(scale, row_scale, output_dtype, num_rows, num_outputs):
    if output_dtype == torch.int32:
        assert scale is row_scale is None
        return
    wanted = {torch.float16: torch.float32, torch.bfloat16: torch.bfloat16}[output_dtype]
    assert (scale.dtype, scale.shape[1:]) == (wanted, (num_outputs,))
    assert (row_scale.dtype, row_scale.shape) == (torch.float32, (num_rows,))


def _check_code_scales(x, weight, scales, offsets):
    """Only symmetric 4-bit codes may have groups."""
    assert x.dtype in HALF_TYPES
    assert scales.shape == offsets.shape
    if scales.dim() != 2:
        assert (scales.dim(), weight.dtype) == (3, torch.int32)
        assert x.shape[1] % scales.shape[1] == 0
        assert not offsets.any()


def _only(tensors):
    if tensors is None:
        return None
    (tensor,) = tensors
    assert tensor.is_contiguous()
    return tensor


def _at(tensor, index):
    return None if tensor is None else tensor[index]


def _padded(rows, count):
    filler = torch.nan if rows.is_floating_point() else torch.iinfo(rows.dtype).max
    return torch.cat([rows, rows.new_full((count - len(rows), *rows.shape[1:]), filler)])
