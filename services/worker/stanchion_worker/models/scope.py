"""One module of a checkpoint, such as `model.layers.3.mlp`, and all that building it takes.

Ranks split a layer in a pair of products: each computes some of the first one's outputs, which are
its inputs to the second, and the second's results are summed. A lone rank adds no operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Generic

import torch
from torch.nn import functional

from stanchion_worker.adapters.sites import Adapting
from stanchion_worker.operations import (
    AttentionSpec,
    Excerpt,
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
    layers: list[AttentionSpec] = field(default_factory=list)  # so far, in all of the stage
    states: list[int] = field(default_factory=list)  # their sizes, likewise

    def child(self, name: str) -> "Scope[Rows]":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def projection(
        self,
        name: str,
        shape: tuple[int, int],
        *,
        rows: Sequence[int] | None = None,
        columns: range | None = None,
        has_bias: bool = False,
    ) -> Projection:
        """The bias goes with the first column, so that parts which are summed add it once."""
        module = self.prefix + name
        outputs = ALL if rows is None else _index(rows)
        inputs = ALL if columns is None else slice(columns.start, columns.stop)
        weight = self.weights.weight(module, shape).part(outputs, inputs)
        bias = None if inputs.start else self.weights.bias(module, shape, outputs, has_bias)
        return Projection(weight, bias, module, Excerpt(shape, outputs, inputs))

    def embedding(
        self, name: str, shape: tuple[int, int], columns: range | None = None
    ) -> Callable[[], Rows]:
        """Ranks split it by column, so that a lookup needs no mask."""
        columns = columns or range(shape[1])
        own = self.shard.part(len(columns))
        table = self.projection(name, shape, columns=columns[own.start : own.stop])
        embed, join = self.ops.embedding(table.weight), self.joined(len(columns))
        if isinstance(self.ops, Adapting):
            update = self.ops.lookup_update(table)
            return lambda: join(update(embed()))
        return lambda: join(embed())

    def scale(self, factor: float) -> Unary[Rows]:
        return self.ops.scale(factor) if factor != 1 else lambda x: x

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """In float32."""
        return self.weights.tensor(self.prefix + name, shape)

    def norm(self, name: str, size: int, *, has_bias: bool = False, offset: float = 0) -> Norm:
        """msmodelslim adds a bias where it shifts outliers out of the next product's inputs."""
        module, vector = self.weights.norm_module(self.prefix + name), self.weights.vector
        weight, bias = vector(f"{module}.weight", size) + offset, f"{module}.bias"
        return Norm(weight, vector(bias, size) if has_bias or bias in self.weights.source else None)

    def rms_norm(self, name: str, size: int, epsilon: float, offset: float = 0) -> Unary[Rows]:
        norm = self.norm(name, size, offset=offset)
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
        return self._gathered([[part] for part in self.shard.parts(width)])

    def norms_across_ranks(
        self, norms: Sequence[Norm], epsilon: float, columns: Callable[[Shard], list[range]]
    ) -> Unary[Rows]:
        """`slice_norms` of a row that no rank has whole. Each gives and gets its `columns`."""
        normalise, own = self.ops.slice_norms(norms, epsilon), columns(self.shard)
        if self.shard.collectives is None:
            return normalise

        def pick(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([x[:, part.start : part.stop] for part in own], dim=1)

        gather = self._gathered([columns(peer) for peer in self.shard.peers])
        if len(own) == 1:
            keep = self.ops.columns(own[0])
        else:
            keep = self.ops.collective(pick, sum(map(len, own)))
        return lambda x: keep(normalise(gather(x)))

    def _gathered(self, columns: list[list[range]]) -> Unary[Rows]:
        """A whole row, from the columns that each rank has. Some may have the same."""
        if (collectives := self.shard.collectives) is None:
            return lambda x: x
        widest = max(sum(map(len, parts)) for parts in columns)
        places = {}  # by a part's start: a rank that has it, and where
        for rank, parts in enumerate(columns):
            for part, end in zip(parts, accumulate(map(len, parts)), strict=True):
                places[part.start] = rank, slice(end - len(part), end)
        in_order = [places[start] for start in sorted(places)]

        def join(x: torch.Tensor) -> torch.Tensor:
            rows = collectives.gather(functional.pad(x, (0, widest - x.shape[1])))
            return torch.cat([rows[rank][:, place] for rank, place in in_order], dim=1)

        return self.ops.collective(join, sum(place.stop - place.start for _, place in in_order))


def _index(rows: Sequence[int]) -> slice | torch.Tensor:
    """A slice where it can be one, since that selects without a copy."""
    if isinstance(rows, range) and rows.step == 1:
        return slice(rows.start, rows.stop)
    return torch.tensor(rows, device="cpu")
