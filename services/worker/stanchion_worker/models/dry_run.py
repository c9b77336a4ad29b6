"""Stands in for a backend, to learn what a model will need of one before any weight is read."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from stanchion_worker.operations import DeltaRule, FeedForward, Projection, Router, StateSpace
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight


class DryRun:
    def __init__(self) -> None:
        self.operations = {"embedding", "linear"}  # which the others may be made of
        self.num_weights: Counter[type[Weight]] = Counter()  # in matrices, by scheme
        self.packed_bytes = 0
        self.num_looked_up = 0  # floats in tables that are never multiplied
        self.num_multiplications = 0  # for one token

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        def note(*arguments: object, **_: object) -> Callable[..., None]:
            self.operations.add(operation)
            for each in arguments:
                if isinstance(each, Projection):
                    self.num_multiplications += self._hold(each.weight)
                elif isinstance(each, DeltaRule | StateSpace):  # it decays, grows and is read
                    self.num_multiplications += 3 * each.state_size
                elif operation == "attention" and isinstance(each, Tensor):
                    self.operations.add("attention_sinks")
            return lambda *_, **__: None

        return note

    def embedding(self, table: Weight) -> Callable[[], None]:
        size = self._hold(table)
        if not isinstance(table, Quantised | W8A8):
            self.num_looked_up += size
        return lambda: None

    def tied_embedding(self, table: Projection) -> Any:
        self.operations.add("tied_embedding")
        return [self.linear(table)] * 2

    def either(
        self, condition: object, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> Any:
        return lambda: (then(), otherwise())

    def latent_attention(self, layer: int, *matrices: Tensor) -> Any:
        return self.attention(*(Projection(Floats(each)) for each in matrices))

    def experts(
        self, router: Router, experts: Iterable[FeedForward], activation: object = "silu"
    ) -> Any:
        """The first stands for all, of which a model may have tens of thousands."""
        first, count = next(iter(experts)), len(router.weight)
        num_held = len(router.held) if router.held else count
        for part in filter(None, (first.gate, first.up, first.down)):
            size = self._hold(part.weight, num_held)
            self.num_multiplications += router.num_chosen * size * num_held // count
        self.operations |= {
            "experts",
            "swiglu" if first.gate and activation == "silu" else "activation",
        }
        return self.linear(Projection(Floats(router.weight)))

    def _hold(self, weight: Weight, copies: int = 1) -> int:
        self.num_weights[type(weight)] += copies * (size := math.prod(weight.shape))
        if isinstance(weight, W8A8):
            self.operations.add("int8_linear")
            self.packed_bytes += copies * size
        elif isinstance(weight, Quantised):
            self.operations.add("quantised_linear")
            self.packed_bytes += math.ceil(copies * size * weight.bits / 8)
        return size
