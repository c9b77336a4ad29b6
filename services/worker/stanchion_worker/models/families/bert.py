"""BERT, RoBERTa and XLM-RoBERTa, with a pooling or a classification head.

A batch is its sequences end to end, so no work is spent on padding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_worker.encoder.operations import EncoderOperations, first_row_numbers
from stanchion_worker.models.sentence_transformers import BertConfig, Description, Pooling
from stanchion_worker.operations import Projection, Rows
from stanchion_worker.weights.reader import Checkpoint

_POOLERS: dict[Pooling, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "lasttoken": lambda rows: rows[-1],
}


class Bert:
    def __init__(
        self,
        description: Description,
        checkpoint: Checkpoint,
        operations: EncoderOperations[Any],
        max_tokens: int,
    ) -> None:
        config = self._config = description.config
        self._pooling = description.pooling
        self._device = operations.device
        width = config.hidden_size
        root = "bert." if config.model_type == "bert" else "roberta."
        if f"{root}embeddings.word_embeddings.weight" not in checkpoint:
            root = ""

        def table(name: str, num_rows: int) -> Tensor:
            weight = checkpoint.matrix(
                f"{root}embeddings.{name}_embeddings.weight", num_rows, width
            )
            return weight.to(self._device, copy=True)

        self._words = table("word", config.vocab_size)
        self._positions = table("position", config.max_position_embeddings).float()
        self._segments = table("token_type", config.type_vocab_size).float()
        self._head: list[tuple[Tensor, Tensor]] = []
        if description.traits.task == "score":
            names = (f"{root}pooler.dense", "classifier")
            if config.model_type != "bert":
                names = ("classifier.dense", "classifier.out_proj")
            self._head = [
                (
                    checkpoint.matrix(f"{name}.weight", size, width).to(self._positions, copy=True),
                    checkpoint.vector(f"{name}.bias", size).to(self._device),
                )
                for name, size in zip(names, (width, description.traits.width), strict=True)
            ]

        norm = _layer_norm(operations, checkpoint, config, f"{root}embeddings.LayerNorm")
        *layers, last = (
            _Layer(operations, checkpoint, config, f"{root}encoder.layer.{number}")
            for number in range(config.num_hidden_layers)
        )

        def model(x: Any) -> Any:
            x = norm(x)
            for layer in layers:
                x = layer(x)
            return last(x, keeps_first_rows=self._pooling == "cls")

        self._forward = operations.prepare(model, width, max_tokens)

    @torch.inference_mode()
    def encode(self, specs: Sequence[SequenceSpec]) -> NDArray[np.float32]:
        """`[sequences, width]`, before any activation."""
        lengths = [len(spec.prompt_ids) for spec in specs]
        hidden = self._forward(self._embed(specs, lengths), lengths)
        # One sequence at a time: torch's sums and products depend on the shape of their batch.
        sequences = torch.split(hidden, 1 if self._pooling == "cls" else lengths)
        vectors = [self._classify(_POOLERS[self._pooling](rows)) for rows in sequences]
        return torch.stack(vectors).cpu().numpy()

    def _embed(self, specs: Sequence[SequenceSpec], lengths: list[int]) -> Tensor:
        config = self._config
        token_ids = np.concatenate([spec.prompt_ids for spec in specs])
        positions = np.arange(len(token_ids)) - np.repeat(first_row_numbers(lengths), lengths)
        second_starts = [(spec.pooling and spec.pooling.second_start) or np.inf for spec in specs]
        segments = (positions >= np.repeat(second_starts, lengths)) * (config.type_vocab_size > 1)
        indices = np.stack([token_ids, segments, positions + config.first_position])
        word, segment, position = torch.from_numpy(indices).to(self._device)
        embedded = functional.embedding(word, self._words).float()
        embedded += functional.embedding(segment, self._segments)
        return embedded.add_(functional.embedding(position, self._positions))

    def _classify(self, pooled: Tensor) -> Tensor:
        if not self._head:
            return pooled
        dense, classifier = self._head
        return functional.linear(functional.linear(pooled, *dense).tanh(), *classifier)


class _Layer(Generic[Rows]):
    def __init__(
        self,
        operations: EncoderOperations[Rows],
        checkpoint: Checkpoint,
        config: BertConfig,
        prefix: str,
    ) -> None:
        width, inner = config.hidden_size, config.intermediate_size

        def projection(name: str, num_outputs: int = width, num_inputs: int = width) -> Projection:
            return Projection(
                checkpoint.matrix(f"{prefix}.{name}.weight", num_outputs, num_inputs),
                checkpoint.vector(f"{prefix}.{name}.bias", num_outputs),
            )

        norm = partial(_layer_norm, operations, checkpoint, config)
        self._operations = operations
        self._num_heads = config.num_attention_heads
        self._qkv = operations.linear(
            *(projection(f"attention.self.{name}") for name in ("query", "key", "value"))
        )
        self._merge = operations.linear(projection("attention.output.dense"))
        self._attention_norm = norm(f"{prefix}.attention.output.LayerNorm")
        self._up = operations.linear(projection("intermediate.dense", num_outputs=inner))
        self._down = operations.linear(projection("output.dense", num_inputs=inner))
        self._output_norm = norm(f"{prefix}.output.LayerNorm")

    def __call__(self, x: Rows, *, keeps_first_rows: bool = False) -> Rows:
        operations = self._operations
        attended = operations.attention(self._qkv(x), self._num_heads)
        if keeps_first_rows:  # from here on rows do not meet, and the others would go unread
            x, attended = operations.first_rows(x), operations.first_rows(attended)
        x = self._attention_norm(self._merge(attended, x))
        return self._output_norm(self._down(operations.gelu(self._up(x)), x))


def _layer_norm(
    operations: EncoderOperations[Rows], checkpoint: Checkpoint, config: BertConfig, name: str
) -> Callable[[Rows], Rows]:
    weight, bias = (
        checkpoint.vector(f"{name}.{p}", config.hidden_size) for p in ("weight", "bias")
    )
    return operations.layer_norm(weight, bias, config.layer_norm_eps)
