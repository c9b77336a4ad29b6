"""Attention with grouped queries, for this rank's heads."""

from collections.abc import Callable
from typing import Literal, assert_never

import torch

from stanchion_worker.adapters.sites import Adapting, Site, Spellings
from stanchion_worker.models.decoder import Attention, Decoder
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import (
    AttentionSpec,
    Excerpt,
    Linear,
    Norm,
    Projection,
    Rows,
    Unary,
)
from stanchion_worker.shard import Shard, scaled
from stanchion_worker.weights.weight import ALL

Layout = Literal[
    "plain",  # q_proj, k_proj and v_proj
    "interleaved",  # likewise, but rope pairs neighbours; a norm of the heads must be weightless
    "gated",  # in q_proj, each head's query is followed by a gate for its result
    "fused",  # qkv_proj
    "keys_as_values",  # k_proj gives both, which differ once they are normalised and rotated
]
HeadNorm = Literal[
    "each",  # query and key, by q_norm or k_norm
    "each_and_values",  # and each value, by no weight
    "weightless",  # each query and key
    "across",  # all queries as one by q_norm, and all keys by k_norm
]


def grouped_attention(
    scope: Scope[Rows],
    config: Decoder,
    spec: AttentionSpec,
    *,
    layout: Layout = "plain",
    head_norm: HeadNorm | None = None,
    has_qkv_bias: bool = False,
    has_sinks: bool = False,
) -> Attention[Rows]:
    """`config.attention_bias` gives all four projections a bias."""
    ops, (layer, heads, _) = scope.ops, scope.add_layer(spec)
    parts = _projections(scope, config, spec, layout, has_qkv_bias or config.attention_bias)
    qkv, normalise = ops.linear(*parts[:3]), _head_norms(scope, config, spec, head_norm)
    sinks = scope.tensor("sinks", spec.num_heads)[heads.start : heads.stop] if has_sinks else None
    attend = ops.attention(layer, sinks)
    output = attention_output(scope, config, spec, heads, spec.head_size)
    if layout != "gated":
        return lambda x: attend(normalise(qkv(x))), output
    gate, sigmoid = ops.linear(parts[3]), ops.activation("sigmoid")
    return lambda x: ops.multiply(attend(normalise(qkv(x))), sigmoid(gate(x))), output


def shared_attention(
    scope: Scope[Rows], config: Decoder, spec: AttentionSpec, layer: int
) -> Attention[Rows]:
    """Has only queries, each with a norm. They attend to the cache of that earlier layer."""
    ops, size = scope.ops, spec.head_size
    heads, _ = scope.shard.heads(spec.num_heads, spec.num_kv_heads)
    shape, own = (spec.num_heads * size, config.hidden_size), scaled(heads, size)
    project = ops.linear(
        scope.projection("q_proj", shape, rows=own, has_bias=config.attention_bias)
    )
    norm = scope.norm("q_norm", size, offset=config.NORM_OFFSET)
    normalise = ops.slice_norms([norm] * len(heads), config.rms_norm_eps)
    attend, output = ops.shared_attention(layer), attention_output(scope, config, spec, heads, size)
    return lambda x: attend(normalise(project(x))), output


def attention_output(
    scope: Scope[Rows], config: Decoder, spec: AttentionSpec, heads: range, value_size: int
) -> Linear[Rows]:
    shape, own = (config.hidden_size, spec.num_heads * value_size), scaled(heads, value_size)
    projection = scope.projection("o_proj", shape, columns=own, has_bias=config.attention_bias)
    return scope.ops.linear(projection)


def adapted_latents(
    scope: Scope[Rows],
    attend: Callable[..., Rows],
    spec: AttentionSpec,
    plain_size: int,
    value_size: int,
) -> Callable[..., Rows]:
    """Lets adapters update kv_b_proj, which `attend` has absorbed."""
    if not isinstance(scope.ops, Adapting):
        return attend
    heads, _ = scope.shard.heads(spec.num_heads, spec.num_kv_heads)
    size, module = plain_size + value_size, f"{scope.prefix}kv_b_proj"
    shape = spec.num_heads * size, spec.latent_size or 0

    def sites(start: int, end: int, *, is_transposed: bool) -> list[Spellings]:
        parts = (Excerpt(shape, slice(x * size + start, x * size + end), ALL) for x in heads)
        return [(Site(module, part, is_transposed=is_transposed),) for part in parts]

    keys, values = (
        sites(0, plain_size, is_transposed=True),
        sites(plain_size, size, is_transposed=False),
    )
    return scope.ops.adapted_latent_attention(attend, keys + values)


def _projections(
    scope: Scope[Rows], config: Decoder, spec: AttentionSpec, layout: Layout, has_bias: bool
) -> list[Projection]:
    """Queries, keys, values and perhaps gates."""
    size, num_heads, num_kv_heads = spec.head_size, spec.num_heads, spec.num_kv_heads
    heads, kv_heads = scope.shard.heads(num_heads, num_kv_heads)

    def read(name: str, count: int, own: range, order: list[int] | None = None) -> Projection:
        rows = [head * size + i for head in own for i in order] if order else scaled(own, size)
        shape = count * size, config.hidden_size
        return scope.projection(name, shape, rows=rows, has_bias=has_bias)

    if layout == "fused":
        count = num_heads + 2 * num_kv_heads
        return [read("qkv_proj", count, own) for own in _side_by_side(spec, scope.shard)]
    values = read("k_proj" if layout == "keys_as_values" else "v_proj", num_kv_heads, kv_heads)
    if layout == "gated":
        queries, gates = (
            read("q_proj", 2 * num_heads, scaled(heads, 2)[first::2], [*range(size)])
            for first in (0, 1)
        )
        return [queries, read("k_proj", num_kv_heads, kv_heads), values, gates]
    order, rotated = None, 2 * len(spec.rope_frequencies)
    if layout == "interleaved" and rotated:
        # Backends pair halves. Reordering queries and keys alike leaves their products as they are.
        order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, size)]
    queries = read("q_proj", num_heads, heads, order)
    return [queries, read("k_proj", num_kv_heads, kv_heads, order), values]


def _head_norms(
    scope: Scope[Rows], config: Decoder, spec: AttentionSpec, kind: HeadNorm | None
) -> Unary[Rows]:
    size, epsilon = spec.head_size, config.rms_norm_eps
    heads, kv_heads = scope.shard.heads(spec.num_heads, spec.num_kv_heads)
    match kind:
        case None:
            return lambda x: x
        case "each" | "each_and_values":
            query, key = (scope.norm(f"{x}_norm", size, offset=config.NORM_OFFSET) for x in "qk")
        case "weightless":
            query = key = Norm(torch.ones(size))
        case "across":
            counts = {"q_norm": spec.num_heads, "k_norm": spec.num_kv_heads}
            norms = [scope.norm(x, n * size, offset=config.NORM_OFFSET) for x, n in counts.items()]
            return scope.norms_across_ranks(
                norms, epsilon, lambda shard: [scaled(x, size) for x in _side_by_side(spec, shard)]
            )
        case _:
            assert_never(kind)
    norms = [query] * len(heads) + [key] * len(kv_heads)
    if kind == "each_and_values":
        norms += [Norm(torch.ones(size))] * len(kv_heads)
    return scope.ops.slice_norms(norms, epsilon)


def _side_by_side(spec: AttentionSpec, shard: Shard) -> list[range]:
    """A rank's heads in a row of all queries, then all keys, then all values."""
    heads, kv_heads = shard.heads(spec.num_heads, spec.num_kv_heads)
    starts = spec.num_heads, spec.num_heads + spec.num_kv_heads
    return [heads, *(range(start + kv_heads.start, start + kv_heads.stop) for start in starts)]
