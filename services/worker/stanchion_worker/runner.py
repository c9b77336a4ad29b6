"""The boundary between the step loop and whatever computes the model.

A backend is a function `(RunnerOptions) -> Runner`. Other packages offer theirs under the entry
point group `stanchion.backends`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan, Window
from stanchion_worker.pool_claim import ClaimPool
from stanchion_worker.shard import WHOLE, Shard

BuiltinBackend = Literal["auto", "cpu", "portable"]
Device = Literal["auto", "cpu", "cuda", "npu"]
WeightType = Literal["auto", "bfloat16", "float16", "float32"]
CacheType = Literal["auto", "float16", "float32", "fp8"]
ProductType = Literal["int16", "int8"]  # that the cpu backend can round its products to
# vLLM's names for what a checkpoint holds, which must agree with it. Only fp8 rounds a 16-bit one.
SchemeName = Literal[
    "auto-round",
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fp8",
    "gguf",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "moe_wna16",
    "mxfp4",
]
Quantization = Literal[ProductType, "int4", SchemeName]  # int4 rounds weights as they are read


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    folder: Path  # holds config.json and the safetensors files
    device: Device = "auto"
    dtype: WeightType = "auto"  # "auto" keeps the checkpoint's
    quantization: Quantization | None = None
    kv_cache_dtype: CacheType = "auto"
    kv_cache_bytes: int | None = None  # None: the backend sizes the pool from free memory
    accepts_less_cache: bool = False  # than `kv_cache_bytes`, if only that is free
    pool_share: float = 1.0  # of the pool that it would size so; the rest is a draft model's
    reserved_bytes: int = 0  # to leave free on the device, for a draft model's weights
    claim_pool: ClaimPool | None = None  # sizes the pool, where other models may share the memory
    num_local_workers: int = 1  # how many share this machine's memory and its accelerators
    shares_accelerators: bool = True  # if not, each of them has its own
    num_local_ranks: int = 1  # of each; they share the memory, but no accelerator
    gpu_memory_utilization: float = 0.9
    block_size: int | None = None  # None: the backend's own
    max_model_len: int | None = None  # None: the model's own
    max_step_tokens: int = 512  # no plan holds more
    max_logit_rows: int | None = None  # of a plan, if the runner's traits repeat it
    num_threads: int = 1
    enforce_eager: bool = False
    trust_remote_code: bool = False
    loads_mtp: bool = False  # the checkpoint's multi-token prediction layer is wanted too
    max_loras: int = 0  # how many adapters one step may use
    max_lora_rank: int | None = None  # None: the backend's own
    takes_images: bool = False  # the model is to be built for a vision tower's rows
    shard: Shard = WHOLE  # always the whole for a plug-in


@dataclass(frozen=True)
class GroupShape:
    """What the cache must know of a group of layers that has a block table of its own."""

    block_size: int
    window: Window | None = None
    cross_length: int | None = None  # it holds so many rows of an encoder's output, not tokens


@dataclass(frozen=True, kw_only=True)
class RunnerTraits:
    backend: str
    arithmetic: str  # all but the weights that decides the results' bits: kernels, types, CPU
    vocab_size: int
    context_length: int
    block_size: int
    num_blocks: int
    # Attending to this many tokens of context costs as much as one token's matrix products.
    context_per_token: float
    # A chunk of several tokens starts at a multiple of this. One of a single token starts anywhere.
    resume_alignment: int = 1
    # If not, a step holds only chunks of a single token or only longer ones.
    takes_mixed_steps: bool = True
    # Empty stands for one group with blocks of `block_size`, which is always the first one's.
    groups: tuple[GroupShape, ...] = ()
    blocks_per_state: int = 0  # in the slot of a sequence's recurrent state, if the model has one
    block_bytes: int = 0  # if it is known
    has_mtp: bool = False  # it takes plans with `hidden_rows`
    max_logit_rows: int | None = None  # of a plan; never fewer than there may be sequences
    max_loras: int = 0  # if any, it is an `AdapterRunner` with so many slots
    runs_ahead: bool = False  # `forward` may return before a step without logit rows is done

    @property
    def resumes_anywhere(self) -> bool:
        """Whether all that is cached of a prefix always suffices to go on from its end."""
        return not (self.blocks_per_state or any(group.window for group in self.groups))

    @property
    def takes_drafts(self) -> bool:
        """A draft makes a longer chunk of a decode, at any position."""
        return self.resume_alignment == 1 and self.takes_mixed_steps

    @property
    def min_step_tokens(self) -> int:
        """With room for fewer, a long prompt could not advance."""
        return max(self.resume_alignment, 1 if self.takes_mixed_steps else 2)


class DeviceError(Exception):
    """The device can no longer be trusted. The engine exits and is replaced."""


class StepTooLargeError(Exception):
    """The device ran out of memory. The step's work is planned again, in smaller steps."""


class Runner(Protocol):
    """Any exception but `DeviceError` fails only the step, and the runner must stay usable."""

    @property
    def traits(self) -> RunnerTraits: ...

    def forward(self, plan: StepPlan) -> None:
        """Makes the copies, writes the chunks to the cache and keeps the logits for `sample`."""

    def sample(self, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        """Draws from the last step's logits, which it leaves as they are."""
