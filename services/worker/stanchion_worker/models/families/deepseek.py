"""DeepSeek-V2, V3 and V3.2: all heads read one latent for each token."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import adapted_latents, attention_output
from stanchion_worker.models.decoder import Attention, Count, Size
from stanchion_worker.models.families.deepseek_moe import DeepseekMoe
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer
from stanchion_worker.operations import Indexer, Linear, Projection, Rows, Unary
from stanchion_worker.shard import scaled

_INNER_NORM_EPSILON = 1e-6  # DeepSeek's code does not take it from the configuration


class _Deepseek(DeepseekMoe, frozen=True):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    def indexer(self, index: int) -> Indexer | None:
        return None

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
            indexer=self.indexer(index),
        )
        layer, heads, _ = scope.add_layer(spec)
        query_latent, queries = self._query_latent(scope), self._queries(scope, heads)
        down = self._from_hidden(scope, "kv_a_proj_with_mqa", spec.head_size)
        compress = ops.linear(self._with_rope_halves(down, spec.head_size))
        normalise = ops.slice_norms([scope.norm("kv_a_layernorm", rank)], _INNER_NORM_EPSILON)
        index_inputs = self._index_inputs(scope.child("indexer"), spec.indexer)

        # Its keys' half is applied transposed, where a scale for each output is of no use.
        shape = spec.num_heads * (plain + value), rank
        up = scope.weights.floats(f"{scope.prefix}kv_b_proj", shape)
        by_head = up.reshape(spec.num_heads, -1, rank)[heads.start : heads.stop]
        attend = ops.latent_attention(layer, by_head[:, :plain], by_head[:, plain:])
        attend = adapted_latents(scope, attend, spec, plain, value)

        def mix(x: Rows) -> Rows:
            latent = query_latent(x)
            return attend(queries(latent), normalise(compress(x)), *index_inputs(x, latent))

        return mix, attention_output(scope, self, spec, heads, value)

    def _query_latent(self, scope: Scope[Rows]) -> Unary[Rows]:
        if (rank := self.q_lora_rank) is None:
            return lambda x: x
        compress = scope.ops.linear(self._from_hidden(scope, "q_a_proj", rank))
        normalise = scope.rms_norm("q_a_layernorm", rank, _INNER_NORM_EPSILON)
        return lambda x: normalise(compress(x))

    def _queries(self, scope: Scope[Rows], heads: range) -> Unary[Rows]:
        size, rank = self.qk_nope_head_dim + self.qk_rope_head_dim, self.q_lora_rank
        shape = self.num_attention_heads * size, rank or self.hidden_size
        up = scope.projection("q_b_proj" if rank else "q_proj", shape, rows=scaled(heads, size))
        return scope.ops.linear(self._with_rope_halves(up, size))

    def _index_inputs(
        self, scope: Scope[Rows], indexer: Indexer | None
    ) -> Callable[[Rows, Rows], list[Rows]]:
        """From the hidden states and the query's latent.

        Every rank computes all heads, since all must pick the same tokens. The positive constants
        that DeepSeek multiplies the merits by change no pick, and are left out.
        """
        if indexer is None:
            return lambda x, latent: []
        ops, heads, size = scope.ops, indexer.num_heads, indexer.head_size
        shape = heads * size, self.q_lora_rank or self.hidden_size
        queries = ops.linear(scope.projection("wq_b", shape))
        key = ops.linear(scope.projection("wk", (size, self.hidden_size)))
        normalise = ops.layer_norm(scope.norm("k_norm", size, has_bias=True), _INNER_NORM_EPSILON)
        weights = ops.linear(scope.projection("weights_proj", (heads, self.hidden_size)))
        return lambda x, latent: [queries(latent), normalise(key(x)), weights(x)]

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
        return projection.reordered(order)


class DeepseekV2(_Deepseek, frozen=True):
    n_routed_experts: Count | None = 64
    n_shared_experts: Count | None = 2
    num_experts_per_tok: Size = 6
    moe_intermediate_size: Size = 1407
    first_k_dense_replace: Count = 0
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: Size | None = None
    topk_group: Size | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0

    def groups(self) -> dict[str, Any]:
        return {} if self.topk_method == "greedy" else super().groups() | {"num_best_in_group": 1}

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        if self.norm_topk_prob:  # DeepSeek's code heeds it and transformers' does not
            raise StartupError(
                "norm_topk_prob is not supported in DeepSeek-V2; use a model that has it false"
            )
        return super().feed_forward(scope, index)


class DeepseekV3(_Deepseek, frozen=True):
    HAS_MTP: ClassVar[bool] = True

    topk_method: Literal["noaux_tc"] = "noaux_tc"


class DeepseekV32(DeepseekV3, frozen=True):
    q_lora_rank: Size = 1536
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def mtp_layer(self, scope: Scope[Rows]) -> list[Sublayer[Rows]]:
        unlisted = msgspec.structs.replace(self, layer_types=None, mlp_layer_types=None)
        return unlisted.layer(scope, self.num_hidden_layers)

    def indexer(self, index: int) -> Indexer:
        self.layer_type(index, "indexed_attention", "deepseek_sparse_attention")
        if self.index_head_dim < self.qk_rope_head_dim:
            raise StartupError(
                f"config.json's index_head_dim is {self.index_head_dim}; it must hold the "
                f"{self.qk_rope_head_dim} dimensions that are rotated (qk_rope_head_dim)"
            )
        return Indexer(self.index_n_heads, self.index_head_dim, self.index_topk)

    def is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super().is_dense(index)
        if index >= len(self.mlp_layer_types):
            raise StartupError(
                f"config.json's mlp_layer_types lacks layer {index}; list every layer"
            )
        return self.mlp_layer_types[index] == "dense"
