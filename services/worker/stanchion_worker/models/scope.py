"""One module of a checkpoint, such as `model.layers.3.mlp`, and all that building it takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic

from stanchion_worker.models.config import ModelConfig
from stanchion_worker.models.split import Split
from stanchion_worker.operations import Norm, Operations, Projection, Rows
from stanchion_worker.weights.reader import Checkpoint


@dataclass(frozen=True)
class Scope(Generic[Rows]):
    prefix: str
    config: ModelConfig
    weights: Checkpoint
    ops: Operations[Rows]
    split: Split[Rows]

    def child(self, name: str) -> "Scope[Rows]":
        return replace(self, prefix=f"{self.prefix}.{name}")

    def projection(
        self,
        name: str,
        num_outputs: int,
        num_inputs: int,
        *,
        rows: range | None = None,
        columns: range | None = None,
        has_bias: bool = False,
    ) -> Projection:
        """See `Checkpoint.projection`."""
        return self.weights.projection(
            f"{self.prefix}.{name}",
            (num_outputs, num_inputs),
            rows=rows,
            columns=columns,
            has_bias=has_bias,
        )

    def norm(self, name: str, size: int) -> Norm:
        return self.weights.norm(f"{self.prefix}.{name}", size)

    def rms_norm(self, name: str, size: int, epsilon: float) -> Callable[[Rows], Rows]:
        norm = self.norm(name, size)
        if norm.bias is None:
            return self.ops.rms_norm(norm.weight, epsilon)
        return self.ops.slice_norms([norm], epsilon)
