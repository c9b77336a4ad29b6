"""ModernBERT: norms first, a gated MLP and rope. Most layers see only a token's neighbours."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal

from torch import Tensor
from torch.nn import functional

from stanchion_shared.errors import StartupError
from stanchion_worker.models.decoder import Size
from stanchion_worker.models.encoder import Embedding, Encoder, host_linear
from stanchion_worker.models.feed_forward import activation_named
from stanchion_worker.models.rope import RopeParameters, rope_frequencies
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sublayer import Sublayer, chain
from stanchion_worker.operations import BidirectionalSpec, Linear, Rows, Unary
from stanchion_worker.weights.reader import WeightReader

_HEAD_ACTIVATIONS: dict[str, Unary[Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class ModernBert(Encoder, frozen=True, kw_only=True):
    RENAMES: ClassVar[Mapping[str, str]] = {r"^model\.": ""}

    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128  # half of it lies on each side
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    global_attn_every_n_layers: Size = 3
    rope_parameters: RopeParameters | None = None
    rope_scaling: None = None
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "gelu_pytorch_tanh", "relu", "silu"] = "gelu"
    classifier_bias: bool = False

    @property
    def head_pooling(self) -> Literal["cls", "mean"]:
        return self.classifier_pooling

    def embedding(self, weights: WeightReader) -> Embedding:
        words = self.table(weights, "embeddings.tok_embeddings", self.vocab_size)
        return lambda token_ids, *_: functional.embedding(token_ids, words).float()

    def build(self, scope: Scope[Rows], keeps_logit_rows: bool) -> list[Unary[Rows]]:
        layers = (self._layer(scope.child(f"layers.{i}"), i) for i in range(self.num_hidden_layers))
        sublayers = [each for layer in layers for each in layer]
        return [
            self._norm(scope, "embeddings.norm"),
            chain(sublayers, scope.ops.logit_rows if keeps_logit_rows else None),
            self._norm(scope, "final_norm"),
        ]

    def classifier(self, weights: WeightReader, num_labels: int) -> Unary[Tensor]:
        width, activate = self.hidden_size, _HEAD_ACTIVATIONS[self.classifier_activation]
        dense = host_linear(weights, "head.dense", (width, width), self.classifier_bias)
        gains = weights.vector("head.norm.weight", width)
        bias = weights.vector("head.norm.bias", width) if self.norm_bias else None
        out = host_linear(weights, "classifier", (num_labels, width))
        return lambda pooled: out(
            functional.layer_norm(activate(dense(pooled)), [width], gains, bias, self.norm_eps)
        )

    def _layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        ops, width, inner = scope.ops, self.hidden_size, self.intermediate_size

        def linear(name: str, shape: tuple[int, int], has_bias: bool) -> Linear[Rows]:
            return ops.linear(scope.projection(name, shape, has_bias=has_bias))

        qkv = linear("attn.Wqkv", (3 * width, width), self.attention_bias)
        attend = ops.bidirectional_attention(self._attention_spec(index))
        merge = linear("attn.Wo", (width, width), self.attention_bias)
        up = linear("mlp.Wi", (2 * inner, width), self.mlp_bias)
        activate = ops.activation(activation_named(self.hidden_activation), is_gated=True)
        down = linear("mlp.Wo", (width, inner), self.mlp_bias)

        def mlp(x: Rows, residual: Rows | None = None, /) -> Rows:
            return down(activate(up(x)), residual)

        # The first layer follows the embedding's norm, and has none of its own.
        norm: Unary[Rows] = self._norm(scope, "attn_norm") if index else lambda x: x
        return [
            Sublayer(norm, lambda x: attend(qkv(x)), merge),
            Sublayer(self._norm(scope, "mlp_norm"), None, mlp),
        ]

    def _attention_spec(self, index: int) -> BidirectionalSpec:
        if self.layer_types is None:
            is_local = index % self.global_attn_every_n_layers > 0
        elif index < len(self.layer_types):
            is_local = self.layer_types[index] == "sliding_attention"
        else:
            raise StartupError(f"config.json's layer_types lacks layer {index}; list every layer")
        saved = self.rope_parameters or RopeParameters()
        rope = (saved.sliding_attention if is_local else saved.full_attention) or RopeParameters()
        if rope.kind != "default":
            raise StartupError(
                f"rope type {rope.kind!r} is not supported in an encoder; use an unscaled model"
            )
        theta = rope.rope_theta or (self.local_rope_theta if is_local else self.global_rope_theta)
        head_size = self.hidden_size // self.num_attention_heads
        return BidirectionalSpec(
            num_heads=self.num_attention_heads,
            rope_frequencies=rope_frequencies(RopeParameters(rope_theta=theta), head_size),
            reach=self.local_attention // 2 if is_local else None,
        )

    def _norm(self, scope: Scope[Rows], name: str) -> Unary[Rows]:
        norm = scope.norm(name, self.hidden_size, has_bias=self.norm_bias)
        return scope.ops.layer_norm(norm, self.norm_eps)
