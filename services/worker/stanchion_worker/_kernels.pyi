"""The native module, built from services/worker/csrc. Callers check indices; it checks shapes."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.operations import LayerGroup, Router
from stanchion_worker.plan import Draw, StepPlan

SOURCE_DIGEST: str

def instruction_sets() -> list[str]: ...

class Processor:
    def __init__(self, instruction_set: str, num_threads: int) -> None: ...

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int16 = 3
    int8 = 4
    w8a8 = 5

class Rows:
    def __init__(self, capacity: int, width: int) -> None: ...
    def resize(self, count: int) -> None: ...
    def trim(self, num_kept: int) -> None: ...
    def view(self) -> NDArray[np.float32]: ...

class Matrix:
    def __init__(
        self,
        processor: Processor,
        parts: Sequence[Tensor],
        format: Format,
        gated: bool = False,
        scales: Sequence[float] = (),
    ) -> None: ...

class Step:
    def __init__(self, plan: StepPlan, /) -> None: ...

class GroupStorage:
    def __init__(
        self, processor: Processor, group: LayerGroup, block_size: int, format: Format, /
    ) -> None: ...
    @property
    def block_bytes(self) -> int: ...
    def allocate(self, num_blocks: int) -> None: ...
    def begin(self, step: Step) -> None: ...

class PagedAttention(GroupStorage): ...
class PagedLatents(GroupStorage): ...

class GroupedProduct:
    def __init__(self, processor: Processor, /) -> None: ...

class Operation:
    def output_width(self, input_widths: Sequence[int], /) -> int: ...

class Linear(Operation):
    def __init__(self, processor: Processor, matrix: Matrix, bias: Sequence[float], /) -> None: ...

class LatentAttention(Operation):
    def __init__(
        self,
        shared: PagedLatents,
        layer: int,
        product: GroupedProduct,
        into_latent: Sequence[Linear],
        to_value: Sequence[Linear],
        /,
    ) -> None: ...

class Experts(Operation):
    def __init__(
        self,
        product: GroupedProduct,
        scorer: Linear,
        router: Router,
        choice_bias: Sequence[float],
        gate_ups: Sequence[Linear],
        downs: Sequence[Linear],
        /,
    ) -> None: ...

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    relu2 = 4

def embedding(processor: Processor, table: Matrix, /) -> Operation: ...
def layer_norm(
    processor: Processor, weight: Sequence[float], bias: Sequence[float], epsilon: float, /
) -> Operation: ...
def rms_norm(processor: Processor, weight: Sequence[float], epsilon: float, /) -> Operation: ...
def slice_norms(
    processor: Processor,
    sizes: Sequence[int],
    weights: Sequence[float],
    biases: Sequence[float],
    epsilon: float,
    /,
) -> Operation: ...
def activation(processor: Processor, function: Activation, gated: bool, /) -> Operation: ...
def scaled_sum(processor: Processor, factor: float, /) -> Operation: ...
def logit_rows() -> Operation: ...
def attention(shared: PagedAttention, layer: int, /) -> Operation: ...
def bidirectional_attention(processor: Processor, num_heads: int, /) -> Operation: ...

class Program:
    def append(self, operation: Operation, inputs: Sequence[Rows], out: Rows) -> None: ...
    def run(self, step: Step) -> None: ...

class Verdict(enum.Enum):
    drawn = 0
    not_finite = 1
    nothing_allowed = 2

class Outcome:
    @property
    def verdict(self) -> Verdict: ...
    @property
    def token_id(self) -> int: ...
    @property
    def logprob(self) -> float | None: ...
    @property
    def top(self) -> list[tuple[int, float]]: ...

def sample(
    processor: Processor,
    logits: NDArray[np.float32],
    draws: Sequence[Draw],
    uniforms: Sequence[float],
) -> list[Outcome]: ...
