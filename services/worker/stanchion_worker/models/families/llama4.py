"""Llama 4: most layers attend within fixed windows, and the others to all, without rope."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Count, Decoder, Size
from stanchion_worker.models.feed_forward import gated_mlp, routed_experts, with_shared_expert
from stanchion_worker.models.rope import NO_ROPE
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows, Sharpening
from stanchion_worker.plan import Window

_KINDS = "full_attention", "chunked_attention"


class Llama4(Decoder, frozen=True):
    RENAMES: ClassVar[Mapping[str, str]] = {r"\.feed_forward\.": ".mlp."}

    # Beside a tower, config.json may leave out any setting that has its default.
    vocab_size: Size = 202_048
    hidden_size: Size = 5120
    intermediate_size: Size = 8192  # of an expert
    intermediate_size_mlp: Size = 16_384
    num_hidden_layers: Size = 48
    num_attention_heads: Size = 40
    max_position_embeddings: Size = 131_072
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    rope_theta: float = 500_000.0
    no_rope_layers: list[int] | None = None  # despite its name, 1 where a layer has rope
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Size | None = 8192
    use_qk_norm: bool = True
    attn_temperature_tuning: bool | int = True  # the first release says 4
    attn_scale: float = 0.1
    floor_scale: Size = 8192
    num_local_experts: Count = 16
    num_experts_per_tok: Count = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Count = 1

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        has_rope, size = self._has_rope(index), self.attention_chunk_size
        spec = self.attention_spec(rope=None if has_rope else NO_ROPE)
        if self.layer_type(index, _KINDS[has_rope], *_KINDS) == "chunked_attention" and size:
            spec = replace(spec, window=Window(size, is_fixed=True))
        if self.attn_temperature_tuning and not has_rope:
            spec = replace(spec, sharpening=Sharpening(self.attn_scale, self.floor_scale, lead=1))
        if not (self.use_qk_norm and has_rope):
            return grouped_attention(scope, self, spec, layout="interleaved")
        # The norm follows the rotation, which changes no length, and so undoes YaRN's gain.
        spec = replace(spec, custom_scale=None)
        return grouped_attention(scope, self, spec, layout="interleaved", head_norm="weightless")

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        if not self._has_experts(index):
            return gated_mlp(scope, self, self.intermediate_size_mlp)
        routed = routed_experts(
            *(scope, self, self.num_local_experts, self.intermediate_size),
            router_name="router",
            num_chosen=self.num_experts_per_tok,
            is_sigmoid=True,
            weighs_inputs=True,
        )
        shared = gated_mlp(scope.child("shared_expert"), self, self.intermediate_size)
        return with_shared_expert(routed, shared)

    def _has_rope(self, index: int) -> bool:
        if not self.no_rope_layers:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise StartupError(
                f"config.json's no_rope_layers lacks layer {index}; list every layer"
            )
        return bool(self.no_rope_layers[index])

    def _has_experts(self, index: int) -> bool:
        if self.moe_layers is not None:
            return index in self.moe_layers
        step = self.interleave_moe_layer_step
        return step > 0 and (index + 1) % step == 0
