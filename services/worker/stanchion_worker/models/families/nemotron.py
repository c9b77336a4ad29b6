"""Nemotron-H: each layer is just one of Mamba-2, attention without rope, an MLP and experts."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import (
    activation_named,
    gated_mlp,
    in_latent_width,
    routed_experts,
    with_shared_expert,
)
from stanchion_worker.models.mlp_layout import UNGATED
from stanchion_worker.models.recurrent_mixers import Mamba2, Taps
from stanchion_worker.models.rope import NO_ROPE
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer, sublayer
from stanchion_worker.operations import Linear, Rows

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_LAYER_TYPES = (*_LETTERS.values(), "linear_attention", "full_attention")


class NemotronH(Decoder, frozen=True, kw_only=True):
    ALIASES: ClassVar[Mapping[str, str]] = {
        "layers_block_type": "layer_types",
        "layer_norm_epsilon": "rms_norm_eps",
        "mlp_hidden_act": "hidden_act",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    RENAMES: ClassVar[Mapping[str, str]] = {
        r"^backbone\.": "model.",
        r"^model\.embeddings?\.": "model.embed_tokens.",  # transformers once saved the singular
        r"^model\.norm_f\.": "model.norm.",
    }

    num_hidden_layers: Size = 1  # the layers' types count them instead
    hybrid_override_pattern: Annotated[str, msgspec.Meta(pattern=r"\A[M*E-]+\Z")] = "ME*-"
    num_key_value_heads: Size | None = 8
    attention_head_dim: Size = 128  # an older name of `head_dim`
    sliding_window: None = None
    hidden_act: str = "relu2"
    rms_norm_eps: float = 1e-5
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    mamba_hidden_act: str = "silu"
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: Taps = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: tuple[float, float] = (0.0, math.inf)  # `time_step_min` only initialises
    n_routed_experts: Count = 8
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def sublayers(self, scope: Scope[Rows]) -> list[Sublayer[Rows]]:
        kinds = self.layer_types or [_LETTERS[each] for each in self.hybrid_override_pattern]
        listed = msgspec.structs.replace(self, layer_types=kinds, num_hidden_layers=len(kinds))
        return Decoder.sublayers(listed, scope)

    def layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        norm, mixer = self.norm(scope, "norm"), scope.child("mixer")
        match self.layer_type(index, *_LAYER_TYPES):
            case "mamba" | "linear_attention":
                return [sublayer(scope, norm, *self._mamba.build(mixer, self))]
            case "attention" | "full_attention":
                return [sublayer(scope, norm, *self.attention(mixer, index))]
            case "moe":
                return [sublayer(scope, norm, None, self._experts(mixer))]
            case _:
                return [sublayer(scope, norm, None, self.feed_forward(mixer, index))]

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec = self.attention_spec(self.head_dim or self.attention_head_dim, rope=NO_ROPE)
        return grouped_attention(scope, self, spec)

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        return gated_mlp(scope, self, self.intermediate_size, UNGATED)

    def _experts(self, scope: Scope[Rows]) -> Linear[Rows]:
        count, width = self.n_routed_experts, self.moe_latent_size
        routed = routed_experts(
            *(scope, self, count, self.moe_intermediate_size, UNGATED),
            width=width,
            num_chosen=self.num_experts_per_tok,
            is_sigmoid=True,
            choice_bias=scope.tensor("gate.e_score_correction_bias", count),
            num_groups=self.n_group,
            num_chosen_groups=self.topk_group,
            normalises=self.norm_topk_prob,
            gain=self.routed_scaling_factor,
        )
        size = self.moe_shared_expert_intermediate_size
        shared = gated_mlp(scope.child("shared_experts"), self, size, UNGATED)
        if width is None:
            return with_shared_expert(routed, shared)
        names = "fc1_latent_proj", "fc2_latent_proj"
        return with_shared_expert(in_latent_width(scope, self, names, width, routed), shared)

    @property
    def _mamba(self) -> Mamba2:
        return Mamba2(
            num_heads=self.mamba_num_heads,
            num_groups=self.n_groups,
            key_size=self.ssm_state_size,
            value_size=self.mamba_head_dim,
            num_taps=self.conv_kernel,
            activation=activation_named(self.mamba_hidden_act),
            has_bias=self.use_bias,
            has_convolution_bias=self.use_conv_bias,
            step_limits=self.time_step_limit,
        )
