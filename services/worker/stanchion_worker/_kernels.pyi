"""The native module, built from services/worker/csrc. Callers check indices; it checks shapes."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.backends.cpu.code_matrix import CodeScheme
from stanchion_worker.operations import (
    BidirectionalSpec,
    Convolution,
    DeltaRule,
    LayerGroup,
    Router,
    StateSpace,
)
from stanchion_worker.plan import Draw, StepPlan

SOURCE_DIGEST: str
STRIP_OUTPUTS: int

def instruction_sets() -> list[str]: ...

class Processor:
    pairs_products: bool
    def __init__(self, instruction_set: str, num_threads: int) -> None: ...
    def record_loops(self) -> None: ...
    def take_loops(self) -> list[tuple[str, int]]:
        """The source file and the number of tasks of each parallel loop since `record_loops`."""
    @property
    def bfloat16_format(self) -> Format: ...
    @property
    def float16_format(self) -> Format: ...

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    w8a8 = 4
    bfloat16_dot = 5
    int16 = 6

class Rows:
    def __init__(self, capacity: int, width: int) -> None: ...
    def resize(self, count: int) -> None: ...
    def trim(self, num_kept: int) -> None: ...
    def view(self) -> NDArray[np.float32]: ...

class CodeType(enum.Enum):
    int4 = 0
    int5 = 1
    int6 = 2
    int8 = 3
    iq4 = 4
    fp4 = 5
    fp8 = 6

class FactorType(enum.Enum):
    int8 = 0
    uint8 = 1
    float8_e4m3fn = 2
    float8_e8m0fnu = 3
    float16 = 4
    bfloat16 = 5
    float32 = 6

class Matrix:
    @property
    def num_bytes(self) -> int: ...

class CodeMatrix(Matrix):
    def __init__(
        self,
        processor: Processor,
        scheme: CodeScheme,
        num_outputs: int,
        gated: bool,
        in_float32: bool,
        /,
    ) -> None: ...
    def fill(
        self,
        processor: Processor,
        first_output: int,
        codes: Tensor,
        factors: Sequence[Tensor],
        scales: Tensor,
        /,
    ) -> None: ...

def dense_matrix(
    processor: Processor,
    parts: Sequence[Tensor],
    format: Format,
    gated: bool = False,
    scales: Sequence[float] = (),
) -> Matrix: ...
def round_rows(
    weights: Tensor,
    bits: int,
    num_threads: int,
    codes: Tensor,
    group_scales: Tensor,
    block_scales: Tensor,
) -> None: ...

class Step:
    def __init__(self, plan: StepPlan, /) -> None: ...

class SharedPool:
    def __init__(self, processor: Processor, block_bytes: int, num_blocks: int) -> None: ...
    def view(self) -> NDArray[np.uint8]: ...
    def copy_blocks(self, step: Step) -> None: ...

class StateStorage:
    def __init__(self, block: int, offset: int, size: int) -> None: ...
    def place_in(self, pool: SharedPool) -> None: ...

class GroupStorage:
    @property
    def block_bytes(self) -> int: ...
    def allocate(self, num_blocks: int) -> None: ...
    def place_in(self, pool: SharedPool) -> None: ...
    def begin(self, step: Step) -> None: ...

class PagedAttention(GroupStorage):
    def fill(self, layer: int, block_table: list[int], rows: NDArray[np.float32]) -> None: ...

class PagedLatents(GroupStorage): ...

def group_storage(
    processor: Processor,
    group: LayerGroup,
    table: int,
    block_size: int,
    format: Format,
    rounds_weights: bool,
    /,
) -> GroupStorage: ...

class GroupedProduct:
    def __init__(self, processor: Processor, /) -> None: ...

class Operation:
    def output_width(self, input_widths: Sequence[int], /) -> int: ...

class Gating:
    def __init__(self, activation: Activation) -> None: ...
    @staticmethod
    def clamped_swiglu(limit: float, sharpness: float, /) -> Gating: ...

class Adapter:
    def __init__(self, num_sites: int, /) -> None: ...
    def add(self, site: int, down: Tensor, up: Tensor, num_outputs: int, gain: float, /) -> None:
        """Both are [strips, inputs, STRIP_OUTPUTS]."""
    @property
    def num_bytes(self) -> int: ...

class AdapterSlots:
    def __init__(self, processor: Processor, num_slots: int, /) -> None: ...
    def place(self, slot: int, adapter: Adapter, /) -> None: ...
    def begin(self, step: Step, /) -> None: ...

class LowRank:
    def __init__(
        self, slots: AdapterSlots, num_inputs: int, widths: Sequence[int], is_lookup: bool = False
    ) -> None: ...

def add_updates(low_rank: LowRank, /) -> Operation: ...

class Linear(Operation):
    def __init__(
        self, processor: Processor, matrix: Matrix, bias: Sequence[float], gating: Gating = ..., /
    ) -> None: ...
    def adapt(self, low_rank: LowRank, /) -> None: ...

class Experts(Operation):
    def adapt(self, slots: AdapterSlots, /) -> None: ...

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
    def adapt(self, slots: AdapterSlots, /) -> None: ...

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    relu2 = 4
    sigmoid = 5

def embedding(processor: Processor, table: Matrix, /) -> Operation: ...
def position_embedding(processor: Processor, table: Matrix, /) -> Operation: ...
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
def soft_cap(processor: Processor, limit: float, /) -> Operation: ...
def multiply(processor: Processor, /) -> Operation: ...
def columns(processor: Processor, first: int, count: int, step: int, /) -> Operation: ...
def side_by_side(processor: Processor, /) -> Operation: ...
def logit_rows() -> Operation: ...
def experts(
    product: GroupedProduct,
    scorer: Linear,
    router: Router,
    ups: Sequence[Linear],
    activation: Activation | None,
    downs: Sequence[Linear],
    gates: Sequence[Linear | None] = (),
    gating: Gating = ...,
) -> Experts: ...
def attention(shared: PagedAttention, layer: int, sinks: Sequence[float], /) -> Operation: ...
def shared_attention(shared: PagedAttention, layer: int, /) -> Operation: ...
def attend_in_turns(
    processor: Processor,
    queries: NDArray[np.float32],
    keys: NDArray[np.float32],
    values: NDArray[np.float32],
    out: NDArray[np.float32],
    may_round: bool,
    num_multiplications: int,
    pause: Callable[[], None],
) -> None: ...
def bidirectional_attention(processor: Processor, spec: BidirectionalSpec, /) -> Operation: ...
def convolution(
    processor: Processor, state: StateStorage, spec: Convolution, activation: Activation | None
) -> Operation: ...
def delta_rule(processor: Processor, state: StateStorage, spec: DeltaRule, /) -> Operation: ...
def state_space(processor: Processor, state: StateStorage, spec: StateSpace, /) -> Operation: ...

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
