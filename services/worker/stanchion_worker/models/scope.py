"""One module of a checkpoint, such as `model.layers.3.mlp`, and all that building it takes.

Ranks split a layer in a pair of products: each computes some of the first one's outputs, which are
its inputs to the second, and the second's results are summed. A lone rank adds no operation.
"""

from dataclasses import dataclass, field, replace
from typing import Generic

import torch
from torch.nn import functional

from stanchion_worker.operations import (
    AttentionSpec,
    Linear,
    Norm,
    Operations,
    Projection,
    Rows,
    Unary,
)
from stanchion_worker.shard import WHOLE, Shard
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.weight import ALL


@dataclass(frozen=True)
class Scope(Generic[Rows]):
    ops: Operations[Rows]
    weights: WeightReader
    shard: Shard = WHOLE
    prefix: str = ""
    layers: list[AttentionSpec] = field(default_factory=list)  # so far, in all of the model
    states: list[int] = field(default_factory=list)  # their sizes, likewise

    def child(self, name: str) -> "Scope[Rows]":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def projection(
        self,
        name: str,
        shape: tuple[int, int],
        *,
        rows: range | None = None,
        columns: range | None = None,
        has_bias: bool = False,
    ) -> Projection:
        """The bias goes with the first column, so that parts which are summed add it once."""
        module = self.prefix + name
        outputs, inputs = (ALL if x is None else slice(x.start, x.stop) for x in (rows, columns))
        weight = self.weights.weight(module, shape).part(outputs, inputs)
        bias = None if inputs.start else self.weights.bias(module, shape, outputs, has_bias)
        return Projection(weight, bias, module)

    def norm(self, name: str, size: int, *, has_bias: bool = False) -> Norm:
        """msmodelslim adds a bias where it shifts outliers out of the next product's inputs."""
        module, vector = self.weights.norm_module(self.prefix + name), self.weights.vector
        weight, bias = vector(f"{module}.weight", size), f"{module}.bias"
        return Norm(weight, vector(bias, size) if has_bias or bias in self.weights.source else None)

    def rms_norm(self, name: str, size: int, epsilon: float) -> Unary[Rows]:
        norm = self.norm(name, size)
        if norm.bias is None:
            return self.ops.rms_norm(norm.weight, epsilon)
        return self.ops.slice_norms([norm], epsilon)

    def add_layer(self, spec: AttentionSpec) -> tuple[int, range, range]:
        """Gives a layer a cache. Returns its number, and this rank's query and KV heads."""
        heads, kv_heads = self.shard.heads(spec.num_heads, spec.num_kv_heads)
        self.layers.append(replace(spec, num_heads=len(heads), num_kv_heads=len(kv_heads)))
        return len(self.layers) - 1, heads, kv_heads

    def add_state(self, size: int) -> int:
        """Gives each sequence this many values of recurrent state. Returns their number."""
        self.states.append(size)
        return len(self.states) - 1

    def summed(self, partial: Linear[Rows]) -> Linear[Rows]:
        """Sums over the ranks. Only the first adds the residual."""
        if self.shard.collectives is None:
            return partial
        add_up, is_first = self.ops.collective(self.shard.collectives.sum), self.shard.rank == 0
        return lambda x, residual=None: add_up(partial(x, residual if is_first else None))

    def joined(self, width: int) -> Unary[Rows]:
        """Sets side by side each rank's `shard.part(width)` of the columns."""
        if (collectives := self.shard.collectives) is None:
            return lambda x: x
        widths = [len(part) for part in self.shard.parts(width)]

        def join(x: torch.Tensor) -> torch.Tensor:
            parts = collectives.gather(functional.pad(x, (0, max(widths) - x.shape[1])))
            return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

        return self.ops.collective(join, width)
