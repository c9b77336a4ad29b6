"""Gemma 2 and 3: local layers between the global ones, and a norm on both sides of a sublayer."""

from dataclasses import replace
from typing import Annotated, ClassVar, NoReturn

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Size
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer, sublayer
from stanchion_worker.operations import AttentionSpec, Rows


class Gemma(Llama, frozen=True):
    """What all generations share. Published files leave out any setting that has its default."""

    vocab_size: Size = 256_000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131_072
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6  # the last of this many layers is global
    final_logit_softcapping: float | None = None

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping

    def window(self, index: int) -> int | None:
        slides = self.is_sliding(index, default=(index + 1) % self.sliding_window_pattern > 0)
        return self.sliding_window if slides else None

    def layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        before, after = (self.norm(scope, f"{x}_layernorm") for x in ("input", "post_attention"))
        attend, output = self.attention(scope.child("self_attn"), index)
        return [sublayer(scope, before, attend, output, after), self.second_half(scope, index)]

    def second_half(self, scope: Scope[Rows], index: int) -> Sublayer[Rows]:
        before, after = (self.norm(scope, f"{x}_feedforward_layernorm") for x in ("pre", "post"))
        return sublayer(scope, before, None, self.feed_forward(scope.child("mlp"), index), after)


class Gemma2(Gemma, frozen=True):
    NORM_OFFSET: ClassVar[float] = 1

    max_position_embeddings: Size = 8192
    sliding_window_pattern: Size = 2
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    use_bidirectional_attention: bool | None = None

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec = replace(self._spec(index), score_cap=self.attn_logit_softcapping)
        return grouped_attention(scope, self, spec)

    def _spec(self, index: int) -> AttentionSpec:
        if self.use_bidirectional_attention:
            refuse_bidirectional()
        scale = self.query_pre_attn_scalar**-0.5
        return self.attention_spec(window=self.window(index), scale=scale)


class Gemma3(Gemma2, frozen=True):
    """A norm on each query and key takes the place of the cap on their scores."""

    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: None = None
    final_logit_softcapping: float | None = None
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0

    @property
    def sliding_rope(self) -> RopeParameters:
        stated = self.rope_parameters and self.rope_parameters.sliding_attention
        return self.completed(stated or RopeParameters(), self.rope_local_base_freq)

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec = replace(self._spec(index), sees_ahead=self.image_feed is not None)
        return grouped_attention(scope, self, spec, head_norm="each")


def refuse_bidirectional() -> NoReturn:
    raise StartupError(
        "use_bidirectional_attention is not supported for text; use a model with causal attention"
    )
