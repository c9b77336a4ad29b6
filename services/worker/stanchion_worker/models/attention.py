"""The first half of a layer, for this rank's heads.

Each kind gives two functions: from hidden states to the heads' results, and from those back.
"""

from collections.abc import Callable
from functools import partial

import torch

from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Projection, Rows
from stanchion_worker.shard import scaled

_LATENT_NORM_EPSILON = 1e-6  # DeepSeek's code does not take it from the configuration


def grouped_attention(
    scope: Scope[Rows], layer: int
) -> tuple[Callable[[Rows], Rows], Linear[Rows]]:
    """Llama's. Qwen2 adds biases, and Qwen3 a norm on each query and key."""
    config, ops = scope.config, scope.ops
    hidden, size = config.hidden_size, config.head_size
    heads, kv_heads = scope.split.shard.heads(config.num_attention_heads, config.num_kv_heads)
    all_queries, all_keys = config.num_attention_heads * size, config.num_kv_heads * size
    from_hidden = partial(scope.projection, num_inputs=hidden, has_bias=config.has_qkv_bias)
    qkv = ops.linear(
        from_hidden("q_proj", all_queries, rows=scaled(heads, size)),
        from_hidden("k_proj", all_keys, rows=scaled(kv_heads, size)),
        from_hidden("v_proj", all_keys, rows=scaled(kv_heads, size)),
    )
    attend = ops.attention(layer)
    output = _output(scope, heads, size)
    if not config.has_head_norms:
        return lambda x: attend(qkv(x)), output
    norms = [scope.norm("q_norm", size)] * len(heads) + [scope.norm("k_norm", size)] * len(kv_heads)
    normalise = ops.slice_norms(norms, config.rms_norm_eps)
    return lambda x: attend(normalise(qkv(x))), output


def latent_attention(scope: Scope[Rows], layer: int) -> tuple[Callable[[Rows], Rows], Linear[Rows]]:
    """DeepSeek's. All heads read one latent for each token, which every rank computes."""
    config, ops = scope.config, scope.ops
    rank, plain, value = config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
    heads, _ = scope.split.shard.heads(config.num_attention_heads, 1)
    queries = _latent_queries(scope, heads)

    width = rank + config.qk_rope_head_dim
    down = scope.projection(
        "kv_a_proj_with_mqa", width, config.hidden_size, has_bias=config.attention_bias
    )
    compress = ops.linear(_with_rope_halves(scope, down, width))
    normalise = ops.slice_norms([scope.norm("kv_a_layernorm", rank)], _LATENT_NORM_EPSILON)

    # Its keys' half is applied transposed, where a scale for each output is of no use.
    up = scope.projection(
        "kv_b_proj",
        config.num_attention_heads * (plain + value),
        rank,
        rows=scaled(heads, plain + value),
    ).dequantised(scope.weights.dtype)
    by_head = up.weight.view(len(heads), plain + value, rank)
    attend = ops.latent_attention(layer, by_head[:, :plain], by_head[:, plain:])
    return lambda x: attend(queries(x), normalise(compress(x))), _output(scope, heads, value)


def _latent_queries(scope: Scope[Rows], heads: range) -> Callable[[Rows], Rows]:
    config, ops = scope.config, scope.ops
    size, rank = config.qk_nope_head_dim + config.qk_rope_head_dim, config.q_lora_rank
    projection = scope.projection(
        "q_proj" if rank is None else "q_b_proj",
        config.num_attention_heads * size,
        rank or config.hidden_size,
        rows=scaled(heads, size),
    )
    expand = ops.linear(_with_rope_halves(scope, projection, size))
    if rank is None:
        return expand
    compress = ops.linear(
        scope.projection("q_a_proj", rank, config.hidden_size, has_bias=config.attention_bias)
    )
    normalise = scope.rms_norm("q_a_layernorm", rank, _LATENT_NORM_EPSILON)
    return lambda x: expand(normalise(compress(x)))


def _with_rope_halves(scope: Scope[Rows], projection: Projection, head_size: int) -> Projection:
    """DeepSeek rotates neighbours at the end of each head, and backends pair halves.

    Reordering queries and keys alike leaves their products as they are.
    """
    if not scope.config.rope_interleave:
        return projection
    first = head_size - scope.config.qk_rope_head_dim
    outputs = torch.arange(len(projection.weight), device="cpu").view(-1, head_size)
    order = torch.cat([outputs[:, :first], outputs[:, first::2], outputs[:, first + 1 :: 2]], dim=1)
    return projection.select(order.flatten())


def _output(scope: Scope[Rows], heads: range, value_size: int) -> Linear[Rows]:
    config = scope.config
    return scope.ops.linear(
        scope.projection(
            "o_proj",
            config.hidden_size,
            config.num_attention_heads * value_size,
            columns=scaled(heads, value_size),
            has_bias=config.attention_bias,
        )
    )
