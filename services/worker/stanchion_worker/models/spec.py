"""What is known of a model before a backend is made for it, and the way to build it on one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stanchion_worker.operations import AttentionSpec, Operations
from stanchion_worker.plan import StepPlan


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    attention: AttentionSpec  # of this rank
    weight_dtype: torch.dtype
    vocab_size: int
    context_length: int
    # These four count the whole model's.
    num_float_weights: int
    num_int8_weights: int = 0
    multiplications_per_token: int  # in the layers' products
    multiplications_per_key: int  # in the layers' attention, for each token of context
    # Whether a step's work depends on its shape alone, so that a device may record it as a graph.
    is_static: bool
    unused_operations: frozenset[str]  # by their names in the self-check, which skips them
    build: Callable[[Operations[Any]], Callable[[], Any]]
    # Is given what runs a step on the built model, and refuses the model if its logits are wrong.
    check: Callable[[Callable[[StepPlan], torch.Tensor]], None] | None = None

    def weight_bytes(self, bytes_per_float: int) -> int:
        return self.num_float_weights * bytes_per_float + self.num_int8_weights
