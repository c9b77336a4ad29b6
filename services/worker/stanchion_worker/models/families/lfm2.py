"""LFM2: a short convolution in most layers, and attention in the rest."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import gated_mlp, routed_experts
from stanchion_worker.models.mlp_layout import NUMBERED
from stanchion_worker.models.recurrent_mixers import Taps, short_convolution
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer, sublayer
from stanchion_worker.operations import Linear, Rows


class Lfm2(Decoder, frozen=True):
    ALIASES: ClassVar[Mapping[str, str]] = {
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    }
    RENAMES: ClassVar[Mapping[str, str]] = {
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.([qk])_layernorm\.": r".\1_norm.",
        r"^model\.embedding_norm\.": "model.norm.",
    }

    num_key_value_heads: Size | None = 8
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope_theta: float = 1_000_000.0
    full_attn_idxs: list[int] | None = None  # None for all
    conv_L_cache: Taps = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256

    def layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        norms = [self.norm(scope, f"{name}_norm") for name in ("operator", "ffn")]
        kinds = "conv", "full_attention"
        usual = kinds[self.full_attn_idxs is None or index in self.full_attn_idxs]
        if self.layer_type(index, usual, *kinds) == "conv":
            sizes = self.hidden_size, self.conv_L_cache
            mixer = short_convolution(scope.child("conv"), *sizes, self.conv_bias)
        else:
            mixer = self.attention(scope.child("self_attn"), index)
        return [
            sublayer(scope, norms[0], *mixer),
            sublayer(scope, norms[1], None, self.feed_forward(scope.child("feed_forward"), index)),
        ]

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        return grouped_attention(scope, self, self.attention_spec(), head_norm="each")

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        size = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                size = int(self.block_ffn_dim_multiplier * size)
                size += -size % self.block_multiple_of
        return gated_mlp(scope, self, size, NUMBERED)


class Lfm2Moe(Lfm2, frozen=True):
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        if index < self.num_dense_layers:
            return gated_mlp(scope, self, self.intermediate_size, NUMBERED)
        count = self.num_experts
        return routed_experts(
            *(scope, self, count, self.moe_intermediate_size, NUMBERED),
            num_chosen=self.num_experts_per_tok,
            is_sigmoid=True,
            choice_bias=scope.tensor("expert_bias", count) if self.use_expert_bias else None,
            normalises=self.norm_topk_prob,
            gain=self.routed_scaling_factor,
        )
