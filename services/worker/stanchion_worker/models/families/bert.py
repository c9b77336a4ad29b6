"""BERT, RoBERTa and XLM-RoBERTa: learnt positions, and a norm after each residual."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.models.decoder import Count
from stanchion_worker.models.encoder import Embedding, Encoder, host_linear
from stanchion_worker.models.feed_forward import activation_named
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import BidirectionalSpec, Projection, Rows, Unary
from stanchion_worker.weights.reader import WeightReader


class Bert(Encoder, frozen=True, kw_only=True):
    RENAMES: ClassVar[Mapping[str, str]] = {
        r"^bert\.": "",  # which it has if it is saved with a head
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
    }
    HEAD: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"

    type_vocab_size: Count = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: Literal["absolute"] | None = "absolute"

    def embedding(self, weights: WeightReader) -> Embedding:
        def table(name: str, num_rows: int) -> Tensor:
            return self.table(weights, f"embeddings.{name}_embeddings", num_rows)

        words = table("word", self.vocab_size)
        types = table("token_type", self.type_vocab_size) if self.type_vocab_size else None
        places = table("position", self.max_position_embeddings)

        def embed(token_ids: Tensor, is_second: Tensor, positions: Tensor) -> Tensor:
            embedded = functional.embedding(token_ids, words).float()
            if types is not None:
                embedded += functional.embedding(is_second.long() * (len(types) > 1), types)
            return embedded.add_(functional.embedding(self.places(token_ids, positions), places))

        return embed

    def places(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Rows of the table of positions."""
        return positions

    def attention_spec(self, weights: WeightReader) -> BidirectionalSpec:
        return BidirectionalSpec(num_heads=self.num_attention_heads)

    def build(self, scope: Scope[Rows], keeps_logit_rows: bool) -> list[Unary[Rows]]:
        spec, last = self.attention_spec(scope.weights), self.num_hidden_layers - 1
        return [self._norm(scope, "embeddings")] + [
            self._layer(scope.child(f"encoder.layer.{i}"), spec, keeps_logit_rows and i == last)
            for i in range(last + 1)
        ]

    def classifier(self, weights: WeightReader, num_labels: int) -> Unary[Tensor]:
        dense, out = (
            host_linear(weights, module, (size, self.hidden_size))
            for module, size in zip(self.HEAD, (self.hidden_size, num_labels), strict=True)
        )
        return lambda pooled: out(self.head_activation(dense(pooled)))

    def head_activation(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _layer(
        self, scope: Scope[Rows], spec: BidirectionalSpec, keeps_logit_rows: bool
    ) -> Unary[Rows]:
        ops, width, inner = scope.ops, self.hidden_size, self.intermediate_size

        def projection(name: str, num_outputs: int = width, num_inputs: int = width) -> Projection:
            return scope.projection(name, (num_outputs, num_inputs), has_bias=True)

        activate = ops.activation(activation_named(self.hidden_act))
        qkv = ops.linear(*(projection(f"attention.self.{x}") for x in ("query", "key", "value")))
        attend = ops.bidirectional_attention(spec)
        merge = ops.linear(projection("attention.output.dense"))
        up = ops.linear(projection("intermediate.dense", num_outputs=inner))
        down = ops.linear(projection("output.dense", num_inputs=inner))
        attention_norm, norm = self._norm(scope, "attention.output"), self._norm(scope, "output")

        def layer(x: Rows) -> Rows:
            attended = attend(qkv(x))
            if keeps_logit_rows:  # from here on rows do not meet, and the others would go unread
                x, attended = ops.logit_rows(x), ops.logit_rows(attended)
            x = attention_norm(merge(attended, x))
            return norm(down(activate(up(x)), x))

        return layer

    def _norm(self, scope: Scope[Rows], parent: str) -> Unary[Rows]:
        norm = scope.norm(f"{parent}.LayerNorm", self.hidden_size, has_bias=True)
        return scope.ops.layer_norm(norm, self.layer_norm_eps)


class Roberta(Bert, frozen=True, kw_only=True):
    RENAMES: ClassVar[Mapping[str, str]] = {r"^roberta\.": "", **Bert.RENAMES}
    HEAD: ClassVar[tuple[str, str]] = "classifier.dense", "classifier.out_proj"

    pad_token_id: Count = 1  # positions start after it

    @property
    def num_positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def places(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """A padding token within a text is not counted."""
        counts = (token_ids != self.pad_token_id).long()
        before = counts.cumsum(0) - counts
        in_earlier_texts = before[torch.arange(len(positions)) - positions]
        return (before - in_earlier_texts + 1) * counts + self.pad_token_id
