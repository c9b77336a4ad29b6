"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped gate."""

from collections.abc import Mapping
from typing import ClassVar

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import routed_experts
from stanchion_worker.models.mlp_layout import MlpLayout
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import ClampedSwiglu, Linear, Rows

_YARN = RopeParameters("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class GptOss(Decoder, frozen=True):
    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    rope_theta: float = 150_000.0
    rope_parameters: RopeParameters | None = _YARN
    sliding_window: Count | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        window = self.sliding_window if self.is_sliding(index, default=index % 2 == 0) else None
        return grouped_attention(scope, self, self.attention_spec(window=window), has_sinks=True)

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        count = self.num_local_experts
        return routed_experts(
            *(scope, self, count, self.intermediate_size, MlpLayout(is_interleaved=True)),
            activation=ClampedSwiglu(self.swiglu_limit, self.swiglu_alpha),
            has_bias=True,
            router_name="router",
            bias=scope.tensor("router.bias", count),
            num_chosen=self.num_experts_per_tok,
            normalises=True,
        )
