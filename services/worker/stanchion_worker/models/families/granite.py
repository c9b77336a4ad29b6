"""Granite 4: Mamba-2 or attention in each layer, perhaps experts, and constant multipliers."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import (
    activation_named,
    gated_mlp,
    routed_experts,
    with_shared_expert,
)
from stanchion_worker.models.mlp_layout import MlpLayout
from stanchion_worker.models.recurrent_mixers import Mamba2, Taps
from stanchion_worker.models.rope import NO_ROPE
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer, sublayer
from stanchion_worker.operations import Linear, Rows

_Factor = Annotated[float, msgspec.Meta(gt=0)]
_LAYOUT = MlpLayout("input_linear", "input_linear", "output_linear")
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


class GraniteHybrid(Decoder, frozen=True):
    ALIASES: ClassVar[Mapping[str, str]] = {"layers_block_type": "layer_types"}
    RENAMES: ClassVar[Mapping[str, str]] = {r"\.router\.layer\.": ".router."}

    embedding_multiplier: _Factor = 1.0
    attention_multiplier: _Factor = 1.0
    residual_multiplier: _Factor = 1.0
    logits_scaling: _Factor = 1.0
    position_embedding_type: Literal["rope", "nope"] | None = None
    normalization_function: Literal["rmsnorm"] = "rmsnorm"
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_expand: Size = 2
    mamba_d_conv: Taps = 4
    mamba_proj_bias: bool = False
    mamba_conv_bias: bool = True
    time_step_limit: tuple[float, float] | None = None

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier

    @property
    def logit_scale(self) -> float:
        return 1 / self.logits_scaling

    def layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        norms = [self.norm(scope, f"{name}_layernorm") for name in ("input", "post_attention")]
        if self.layer_type(index, *_MAMBA, *_ATTENTION) in _MAMBA:
            mixer = self._mamba.build(scope.child("mamba"), self)
        else:
            mixer = self.attention(scope.child("self_attn"), index)
        scale = scope.scale(self.residual_multiplier)
        return [
            sublayer(scope, norms[0], *mixer, scale),
            sublayer(scope, norms[1], None, self.feed_forward(scope, index), scale),
        ]

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        rope = self.rope if self.position_embedding_type == "rope" else NO_ROPE
        spec = self.attention_spec(rope=rope, scale=self.attention_multiplier)
        return grouped_attention(scope, self, spec)

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        shared = gated_mlp(scope.child("shared_mlp"), self, self.shared_intermediate_size, _LAYOUT)
        if not self.num_local_experts:
            return shared
        routed = routed_experts(
            scope.child("block_sparse_moe"),
            *(self, self.num_local_experts, self.intermediate_size, _LAYOUT),
            router_name="router",
            num_chosen=self.num_experts_per_tok,
            normalises=True,
        )
        return with_shared_expert(routed, shared)

    @property
    def _mamba(self) -> Mamba2:
        return Mamba2(
            num_heads=self.mamba_n_heads,
            num_groups=self.mamba_n_groups,
            key_size=self.mamba_d_state,
            value_size=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            num_taps=self.mamba_d_conv,
            activation=activation_named(self.hidden_act),
            has_bias=self.mamba_proj_bias,
            has_convolution_bias=self.mamba_conv_bias,
            step_limits=self.time_step_limit or (0.0, math.inf),
        )
