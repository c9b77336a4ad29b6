"""What is known of a model before a backend is made for it, and the way to build it on one."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.models.hidden_relay import HiddenRelay
from stanchion_worker.operations import AttentionSpec, CacheNeeds, Operations
from stanchion_worker.plan import StepPlan
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Weight

PACKED_SCHEMES = (Quantised, W8A8)  # any other is dequantised at load


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Layers and weights are this rank's. `Geometry` explains its own fields."""

    layers: tuple[AttentionSpec, ...]
    states: tuple[int, ...] = ()
    stages: tuple[CacheNeeds, ...] = ()  # those two for each stage, if there are several
    weight_dtype: torch.dtype
    vocab_size: int
    context_length: int
    arithmetic: tuple[str, ...] = ()  # what was chosen at start, and changes the results
    num_weights: Mapping[type[Weight], int]  # by scheme
    packed_bytes: int = 0  # that those of `PACKED_SCHEMES` take, on any backend
    num_looked_up: int = 0  # floats in tables, which no backend makes narrower
    multiplications_per_token: int  # in the products of this rank and its like in other stages
    is_static: bool
    operations: Set[str]
    build: Callable[[Operations[Any]], Callable[[], Any]]
    # Is given what runs a step on the built model, and refuses the model if its logits are wrong.
    check: Callable[[Callable[[StepPlan], torch.Tensor]], None] | None = None
    begin_step: Callable[[StepPlan], None] | None = None  # is given each plan before it is run
    relay: HiddenRelay | None = None  # if the model is built with its MTP layer

    def weight_bytes(self, float_bytes: float) -> int:
        """On a backend where a weight that is not kept in its scheme takes `float_bytes`."""
        counts = self.num_weights.items()
        num_floats = sum(n for scheme, n in counts if not issubclass(scheme, PACKED_SCHEMES))
        unsaved = self.num_looked_up * max(self.weight_dtype.itemsize - float_bytes, 0)
        return self.packed_bytes + round(num_floats * float_bytes + unsaved)


def context_length(limit: int, max_model_len: int | None) -> int:
    if max_model_len is not None and not 0 < max_model_len <= limit:
        raise StartupError(
            f"--max-model-len is {max_model_len} but the model has {limit} positions; "
            f"give a value from 1 to {limit}, or stretch its rope with --hf-overrides"
        )
    return max_model_len or limit
