"""Qwen3.5 and Qwen3-Next: a gated delta net in most layers, and gated attention in the rest."""

from typing import ClassVar, Literal

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Size
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.feed_forward import (
    activation_named,
    gated_mlp,
    routed_experts,
    sigmoid_gated,
    with_shared_expert,
)
from stanchion_worker.models.recurrent_mixers import GatedDeltaNet, Taps
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer, sublayer
from stanchion_worker.operations import Linear, Rows


class Qwen35(Llama, frozen=True, kw_only=True):
    NORM_OFFSET: ClassVar[float] = 1
    HAS_PARTIAL_ROPE: ClassVar[bool] = True
    HAS_MTP: ClassVar[bool] = True
    MROPE_SECTION: ClassVar[tuple[int, int, int] | None] = (11, 11, 10)
    HAS_FUSED_DELTA_NET: ClassVar[bool] = False

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    partial_rotary_factor: float | None = 0.25
    attn_output_gate: bool = True
    full_attention_interval: Size = 4
    linear_num_value_heads: Size = 32
    linear_num_key_heads: Size = 16
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Taps = 4
    output_gate_type: Literal["silu", "swish"] | None = None  # of the delta net

    def layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        kinds = "full_attention", "linear_attention"
        usual = kinds[(index + 1) % self.full_attention_interval > 0]
        if self.layer_type(index, usual, *kinds) == "full_attention":
            return super().layer(scope, index)
        norms = [self.norm(scope, f"{name}_layernorm") for name in ("input", "post_attention")]
        return [
            sublayer(scope, norms[0], *self._delta_net.build(scope.child("linear_attn"), self)),
            sublayer(scope, norms[1], None, self.feed_forward(scope.child("mlp"), index)),
        ]

    def mtp_layer(self, scope: Scope[Rows]) -> list[Sublayer[Rows]]:
        return super().layer(scope, 0)

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        if not self.attn_output_gate:
            raise StartupError("attn_output_gate is false, which is not supported; it must be true")
        spec = self.attention_spec()
        return grouped_attention(scope, self, spec, layout="gated", head_norm="each")

    @property
    def _delta_net(self) -> GatedDeltaNet:
        return GatedDeltaNet(
            num_heads=self.linear_num_value_heads,
            num_groups=self.linear_num_key_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            num_taps=self.linear_conv_kernel_dim,
            activation=activation_named(self.hidden_act),
            is_fused=self.HAS_FUSED_DELTA_NET,
        )


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    intermediate_size: Size = 5632  # only Qwen3-Next can have layers without experts
    num_key_value_heads: Size | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        return self._experts(scope, normalises=True)

    def _experts(self, scope: Scope[Rows], *, normalises: bool) -> Linear[Rows]:
        routed = routed_experts(
            *(scope, self, self.num_experts, self.moe_intermediate_size),
            num_chosen=self.num_experts_per_tok,
            normalises=normalises,
        )
        shared = gated_mlp(scope.child("shared_expert"), self, self.shared_expert_intermediate_size)
        return with_shared_expert(routed, sigmoid_gated(scope, self, "shared_expert_gate", shared))


class Qwen3Next(Qwen35Moe, frozen=True, kw_only=True):
    HAS_FUSED_DELTA_NET: ClassVar[bool] = True

    num_experts: Count = 512
    num_experts_per_tok: Size = 10
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = True

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        is_dense = (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or ())
        if is_dense or not self.num_experts:
            return gated_mlp(scope, self, self.intermediate_size)
        return self._experts(scope, normalises=self.norm_topk_prob)
