"""The first half of a layer, for this rank's heads."""

from stanchion_worker.models.decoder import Attention, Decoder
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import AttentionSpec, Linear, Rows
from stanchion_worker.shard import scaled


def grouped_attention(
    scope: Scope[Rows],
    config: Decoder,
    spec: AttentionSpec,
    *,
    has_qkv_bias: bool = False,
    has_head_norms: bool = False,
) -> Attention[Rows]:
    ops, size, has_bias = scope.ops, spec.head_size, has_qkv_bias or config.attention_bias
    layer, heads, kv_heads = scope.add_layer(spec)
    queries, keys = ((n * size, config.hidden_size) for n in (spec.num_heads, spec.num_kv_heads))
    qkv = ops.linear(
        scope.projection("q_proj", queries, rows=scaled(heads, size), has_bias=has_bias),
        scope.projection("k_proj", keys, rows=scaled(kv_heads, size), has_bias=has_bias),
        scope.projection("v_proj", keys, rows=scaled(kv_heads, size), has_bias=has_bias),
    )
    attend, output = ops.attention(layer), attention_output(scope, config, spec, heads, size)
    if not has_head_norms:
        return lambda x: attend(qkv(x)), output
    norms = [scope.norm("q_norm", size)] * len(heads) + [scope.norm("k_norm", size)] * len(kv_heads)
    normalise = ops.slice_norms(norms, config.rms_norm_eps)
    return lambda x: attend(normalise(qkv(x))), output


def attention_output(
    scope: Scope[Rows], config: Decoder, spec: AttentionSpec, heads: range, value_size: int
) -> Linear[Rows]:
    shape, own = (config.hidden_size, spec.num_heads * value_size), scaled(heads, value_size)
    projection = scope.projection("o_proj", shape, columns=own, has_bias=config.attention_bias)
    return scope.ops.linear(projection)
