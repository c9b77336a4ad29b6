"""MiniMax-M2: Mixtral with sigmoid routing, partial rope, and one norm across all heads."""

from typing import ClassVar, Literal

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Size
from stanchion_worker.models.families.mixtral import Mixtral
from stanchion_worker.models.feed_forward import routed_experts
from stanchion_worker.models.mlp_layout import NUMBERED
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows


class MiniMaxM2(Mixtral, frozen=True):
    HAS_PARTIAL_ROPE: ClassVar[bool] = True

    head_dim: Size = 128
    rms_norm_eps: float = 1e-6
    rope_theta: float = 5_000_000.0
    rotary_dim: Size | None = None
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    # The published files state these. Other values belong to models that are computed otherwise.
    attn_type_list: list[Literal[1]] | None = None
    sliding_window: None = None
    use_qk_norm: bool = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: bool = True
    shared_intermediate_size: Literal[0] = 0

    @property
    def rope(self) -> RopeParameters:
        if self.rotary_dim is None or self.partial_rotary_factor is not None:
            return super().rope
        share = self.rotary_dim / self.head_dim
        return msgspec.structs.replace(self, partial_rotary_factor=share).rope

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        for name in ("use_qk_norm", "use_routing_bias"):
            if not getattr(self, name):
                raise StartupError(f"MiniMax-M2 needs {name}; use a model that has it true")
        return grouped_attention(scope, self, self.attention_spec(), head_norm="across")

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        return routed_experts(
            *(scope, self, self.num_local_experts, self.intermediate_size, NUMBERED),
            num_chosen=self.num_experts_per_tok,
            is_sigmoid=True,
            choice_bias=scope.tensor("e_score_correction_bias", self.num_local_experts),
            normalises=True,
        )
