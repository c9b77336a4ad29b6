"""Mistral is Llama with a sliding window. Mistral 3 sharpens its queries far into a context."""

from dataclasses import replace

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Rows, Sharpening

_ROPE = RopeParameters(
    "yarn",
    factor=16.0,
    original_max_position_embeddings=16_384,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.1,
)


class Mistral(Llama, frozen=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Count | None = 4096

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.is_sliding(index, default=True) else None


class Mistral3(Mistral, frozen=True):
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    sliding_window: Count | None = None
    rope_theta: float = 1_000_000.0
    rope_parameters: RopeParameters | None = _ROPE

    @classmethod
    def for_model_type(cls, name: object) -> type[Decoder]:
        """The text part of Mistral Small 3 is the older model."""
        if name in ("mistral", "ministral", None):
            return Mistral
        if name != "ministral3":
            raise StartupError(
                f"a text part of type {name!r} is not supported; use a model whose text part is "
                "mistral or ministral3"
            )
        return cls

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        spec, rope = self.attention_spec(window=self.window(index)), self.rope
        if rope.llama_4_scaling_beta:
            period = rope.original_max_position_embeddings
            spec = replace(spec, sharpening=Sharpening(rope.llama_4_scaling_beta, period))
        return grouped_attention(scope, self, spec)
