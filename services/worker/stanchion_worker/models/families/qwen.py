"""Qwen2 adds biases to Llama, Qwen3 a norm on each query and key, and Qwen3-MoE experts."""

from typing import ClassVar

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Size
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.feed_forward import routed_experts
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows


class Qwen2(Llama, frozen=True):
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Count = 28

    def window(self, index: int) -> int | None:
        slides = self.is_sliding(index, default=index >= self.max_window_layers)
        return self.sliding_window if slides and self.use_sliding_window else None

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec = self.attention_spec(window=self.window(index))
        return grouped_attention(scope, self, spec, has_qkv_bias=True)


class Qwen3(Qwen2, frozen=True):
    head_dim: Size | None = 128

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec = self.attention_spec(window=self.window(index))
        return grouped_attention(scope, self, spec, head_norm="each")


class Qwen3VL(Qwen3, frozen=True):
    """Its rope has an axis each for time, height and width, and for text they are all the same."""

    MROPE_SECTION: ClassVar[tuple[int, int, int] | None] = (24, 20, 20)
    DEEPSTACK: ClassVar[tuple[int, ...]] = (8, 16, 24)

    rope_theta: float = 500_000.0


class Qwen3Moe(Qwen3, frozen=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    num_experts: Count = 128
    num_local_experts: Count = 0  # the same, as transformers saves it
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool | None = False

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        count = self.num_local_experts or self.num_experts
        is_dense = (index + 1) % self.decoder_sparse_step or index in (self.mlp_only_layers or ())
        if is_dense or not count:
            return super().feed_forward(scope, index)
        return routed_experts(
            *(scope, self, count, self.moe_intermediate_size),
            num_chosen=self.num_experts_per_tok,
            normalises=bool(self.norm_topk_prob),
        )


class Qwen3VLMoe(Qwen3Moe, frozen=True):
    MROPE_SECTION: ClassVar[tuple[int, int, int] | None] = Qwen3VL.MROPE_SECTION
    DEEPSTACK: ClassVar[tuple[int, ...]] = Qwen3VL.DEEPSTACK

    rope_theta: float = 500_000.0
    num_key_value_heads: Size | None = 16
    num_experts: Count = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    norm_topk_prob: bool | None = True
