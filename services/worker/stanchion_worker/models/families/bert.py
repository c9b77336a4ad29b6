"""BERT, RoBERTa and XLM-RoBERTa. Their tables and classifiers run on the host, in float32."""

from collections.abc import Callable
from typing import ClassVar, Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.models.feed_forward import activation_named
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Projection, Rows, Unary
from stanchion_worker.weights.reader import WeightReader


class Bert(msgspec.Struct, frozen=True):
    ROOT: ClassVar[str] = "bert."  # unless the model is saved without a head

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: Literal["absolute"] | None = "absolute"

    @property
    def num_positions(self) -> int:
        return self.max_position_embeddings

    def embedding(self, weights: WeightReader) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From token ids, whether each is in a pair's second text, and positions."""

        def table(name: str, num_rows: int) -> Tensor:
            module = f"{self._root(weights)}embeddings.{name}_embeddings"
            weight = weights.weight(module, (num_rows, self.hidden_size))
            return weight.dequantised(weights.dtype).clone()

        words, types = table("word", self.vocab_size), table("token_type", self.type_vocab_size)
        places = table("position", self.max_position_embeddings)[-self.num_positions :]

        def embed(token_ids: Tensor, is_second: Tensor, positions: Tensor) -> Tensor:
            embedded = functional.embedding(token_ids, words).float()
            embedded += functional.embedding(is_second.long() * (len(types) > 1), types)
            return embedded.add_(functional.embedding(positions, places))

        return embed

    def build(self, scope: Scope[Rows], keeps_logit_rows: bool) -> list[Unary[Rows]]:
        """The stages from embedded tokens to hidden states, of all rows or only the logit rows."""
        root, last = self._root(scope.weights), self.num_hidden_layers - 1
        return [self._norm(scope, f"{root}embeddings")] + [
            self._layer(scope.child(f"{root}encoder.layer.{i}"), keeps_logit_rows and i == last)
            for i in range(last + 1)
        ]

    def classifier(self, weights: WeightReader, num_labels: int) -> Unary[Tensor]:
        def read(module: str, size: int) -> tuple[Tensor, Tensor]:
            weight = weights.weight(module, (size, self.hidden_size)).dequantised(torch.float32)
            return weight.clone(), weights.vector(f"{module}.bias", size)

        dense, out = map(read, self._head_modules(weights), (self.hidden_size, num_labels))
        return lambda pooled: functional.linear(functional.linear(pooled, *dense).tanh(), *out)

    def _layer(self, scope: Scope[Rows], keeps_logit_rows: bool) -> Unary[Rows]:
        ops, width, inner = scope.ops, self.hidden_size, self.intermediate_size

        def projection(name: str, num_outputs: int = width, num_inputs: int = width) -> Projection:
            return scope.projection(name, (num_outputs, num_inputs), has_bias=True)

        activate = ops.activation(activation_named(self.hidden_act))
        qkv = ops.linear(*(projection(f"attention.self.{x}") for x in ("query", "key", "value")))
        attend = ops.bidirectional_attention(self.num_attention_heads)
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

    def _root(self, weights: WeightReader) -> str:
        has_root = f"{self.ROOT}embeddings.word_embeddings.weight" in weights.source
        return self.ROOT if has_root else ""

    def _head_modules(self, weights: WeightReader) -> tuple[str, str]:
        return f"{self._root(weights)}pooler.dense", "classifier"


class Roberta(Bert, frozen=True):
    ROOT: ClassVar[str] = "roberta."

    pad_token_id: int = 1  # positions start after it

    @property
    def num_positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def _head_modules(self, weights: WeightReader) -> tuple[str, str]:
        return "classifier.dense", "classifier.out_proj"
