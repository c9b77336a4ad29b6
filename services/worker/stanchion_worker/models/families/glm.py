"""GLM-4 MoE: DeepSeek-V3's experts, with grouped queries of which half of each is rotated."""

from typing import ClassVar

import msgspec

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Size
from stanchion_worker.models.families.deepseek_moe import DeepseekMoe
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Rows


class Glm4Moe(DeepseekMoe, frozen=True):
    HAS_PARTIAL_ROPE: ClassVar[bool] = True
    HAS_MTP: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    use_qk_norm: bool = False
    n_routed_experts: Count | None = 128
    moe_intermediate_size: Size = 1408
    first_k_dense_replace: Count = 1
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: float = 1.0

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        return grouped_attention(
            scope,
            msgspec.structs.replace(self, attention_bias=False),  # the output never has one
            self.attention_spec(),
            head_norm="each" if self.use_qk_norm else None,
            has_qkv_bias=self.attention_bias,
        )
