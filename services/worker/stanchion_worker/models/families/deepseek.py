"""DeepSeek-V3: all heads read one latent for each token, and most layers have experts."""

from dataclasses import replace
from typing import Literal

import torch

from stanchion_worker.models.attention import attention_output
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import gated_mlp, routed_experts
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Projection, Rows, Unary
from stanchion_worker.shard import scaled

_LATENT_NORM_EPSILON = 1e-6  # DeepSeek's code does not take it from the configuration


class DeepseekV3(Decoder, frozen=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    n_routed_experts: Count = 256
    num_local_experts: Count = 0  # another name for it
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        ops, rank, rotated = scope.ops, self.kv_lora_rank, self.qk_rope_head_dim
        plain, value = self.qk_nope_head_dim, self.v_head_dim
        spec = replace(
            self.attention_spec(head_size=rotated),
            num_kv_heads=1,  # which every rank computes
            head_size=rank + rotated,
            latent_size=rank,
            custom_scale=self.rope.latent_gain * (plain + rotated) ** -0.5,
            rope_gain=self.rope.gain,
        )
        layer, heads, _ = scope.add_layer(spec)
        queries = self._queries(scope, heads)
        down = self._from_hidden(scope, "kv_a_proj_with_mqa", spec.head_size)
        compress = ops.linear(self._with_rope_halves(down, spec.head_size))
        normalise = ops.slice_norms([scope.norm("kv_a_layernorm", rank)], _LATENT_NORM_EPSILON)

        # Its keys' half is applied transposed, where a scale for each output is of no use.
        shape = spec.num_heads * (plain + value), rank
        up = scope.projection("kv_b_proj", shape, rows=scaled(heads, plain + value))
        by_head = up.weight.dequantised(scope.weights.dtype).view(len(heads), -1, rank)
        attend = ops.latent_attention(layer, by_head[:, :plain], by_head[:, plain:])
        output = attention_output(scope, self, spec, heads, value)
        return lambda x: attend(queries(x), normalise(compress(x))), output

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        count, size = self.num_local_experts or self.n_routed_experts, self.moe_intermediate_size
        if index < self.first_k_dense_replace or not count:
            return gated_mlp(scope, self, self.intermediate_size)
        is_sigmoid = self.scoring_func == "sigmoid"
        bias = f"{scope.prefix}gate.e_score_correction_bias"
        routed = routed_experts(
            *(scope, self, count, size),
            num_chosen=self.num_experts_per_tok,
            is_sigmoid=is_sigmoid,
            choice_bias=scope.weights.vector(bias, count) if is_sigmoid else None,
            num_groups=self.n_group,
            num_chosen_groups=self.topk_group,
            normalises=bool(self.norm_topk_prob),
            gain=self.routed_scaling_factor,
        )
        if not self.n_shared_experts:
            return routed
        shared = gated_mlp(scope.child("shared_experts"), self, self.n_shared_experts * size)
        return lambda x, residual=None: routed(x, shared(x, residual))

    def _queries(self, scope: Scope[Rows], heads: range) -> Unary[Rows]:
        size, rank = self.qk_nope_head_dim + self.qk_rope_head_dim, self.q_lora_rank
        shape = self.num_attention_heads * size, rank or self.hidden_size
        up = scope.projection("q_b_proj" if rank else "q_proj", shape, rows=scaled(heads, size))
        expand = scope.ops.linear(self._with_rope_halves(up, size))
        if rank is None:
            return expand
        compress = scope.ops.linear(self._from_hidden(scope, "q_a_proj", rank))
        normalise = scope.rms_norm("q_a_layernorm", rank, _LATENT_NORM_EPSILON)
        return lambda x: expand(normalise(compress(x)))

    def _from_hidden(self, scope: Scope[Rows], name: str, size: int) -> Projection:
        return scope.projection(name, (size, self.hidden_size), has_bias=self.attention_bias)

    def _with_rope_halves(self, projection: Projection, head_size: int) -> Projection:
        """DeepSeek rotates neighbours at the end of each head, and backends pair halves.

        Reordering queries and keys alike leaves their products as they are.
        """
        if not self.rope_interleave:
            return projection
        first = head_size - self.qk_rope_head_dim
        rows = torch.arange(len(projection.weight), device="cpu").view(-1, head_size)
        order = torch.cat(
            [rows[:, :first], rows[:, first::2], rows[:, first + 1 :: 2]], 1
        ).flatten()
        bias = None if projection.bias is None else projection.bias[order]
        return replace(projection, weight=projection.weight.part(order), bias=bias)
