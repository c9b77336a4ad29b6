"""Phi-3 and Phi-4: Llama with fused projections, and often with partial or long rope."""

from typing import ClassVar

import msgspec

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import gated_mlp
from stanchion_worker.models.mlp_layout import MlpLayout
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows

_FUSED = MlpLayout("gate_up_proj", "gate_up_proj")


class Phi3(Decoder, frozen=True):
    HAS_PARTIAL_ROPE: ClassVar[bool] = True

    rms_norm_eps: float = 1e-5
    original_max_position_embeddings: Size | None = 4096
    sliding_window: Count | None = None

    @property
    def rope(self) -> RopeParameters:
        """The first files had other names for long rope."""
        rope = super().rope
        is_long = rope.kind in ("su", "yarn")
        return msgspec.structs.replace(rope, rope_type="longrope") if is_long else rope

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec = self.attention_spec(window=self.sliding_window)
        return grouped_attention(scope, self, spec, layout="fused")

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        return gated_mlp(scope, self, self.intermediate_size, _FUSED)
