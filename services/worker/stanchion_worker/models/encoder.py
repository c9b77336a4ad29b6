"""What the families of encoders provide. Their tables and heads run on the host, in float32."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from stanchion_shared.errors import StartupError
from stanchion_worker.models.decoder import Size
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Rows, Unary
from stanchion_worker.weights.reader import WeightReader

# From token ids, whether each is in a pair's second text, and positions.
Embedding = Callable[[Tensor, Tensor, Tensor], Tensor]


class Encoder(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are config.json's, with transformers' defaults."""

    ALIASES: ClassVar[Mapping[str, str]] = {}  # both as in `Decoder`
    RENAMES: ClassVar[Mapping[str, str]] = {}

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise StartupError(
                f"config.json gives {self.num_attention_heads} heads for a width of "
                f"{self.hidden_size}; they must divide it"
            )

    @property
    def num_positions(self) -> int:
        return self.max_position_embeddings

    @property
    def head_pooling(self) -> Literal["cls", "mean"]:
        """What `classifier` is given of a sequence's hidden states."""
        return "cls"

    def embedding(self, weights: WeightReader) -> Embedding:
        raise NotImplementedError

    def build(self, scope: Scope[Rows], keeps_logit_rows: bool) -> list[Unary[Rows]]:
        """The stages from embedded tokens to hidden states, of all rows or only the logit rows."""
        raise NotImplementedError

    def classifier(self, weights: WeightReader, num_labels: int) -> Unary[Tensor]:
        raise NotImplementedError

    def table(self, weights: WeightReader, module: str, num_rows: int) -> Tensor:
        return weights.floats(module, (num_rows, self.hidden_size)).clone()


def host_linear(
    weights: WeightReader, module: str, shape: tuple[int, int], has_bias: bool = True
) -> Unary[Tensor]:
    weight = weights.floats(module, shape, torch.float32).clone()
    bias = weights.vector(f"{module}.bias", shape[0]) if has_bias else None
    return lambda x: functional.linear(x, weight, bias)
