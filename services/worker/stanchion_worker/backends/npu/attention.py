"""Paged attention by torch-npu: one operation for prompts, cached prefixes and decoding alike.

Each layer has a key and a value cache of `[blocks, block_size, kv_heads, head_size]`. The
operation validates little of what it is given, so its documented limits are kept here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable.attention import saturated
from stanchion_worker.backends.slots import blocks_of, positions_of, slots_of
from stanchion_worker.plan import Chunk, StepPlan

BLOCK_SIZE = 128
_HEAD_SIZES = (128, 192)
_MAX_GROUP = 64
_MAX_CACHE_WIDTH = 65_535
_MAX_ROTATED_HEADS = 999
_MAX_CHUNKS = 4096
_MASK_SIZE = 2048  # whatever the sequences' lengths
_CAUSAL_FROM_THE_END = 3  # the `sparse_mode` in which the last query sees every key


@dataclass(frozen=True)
class _Call:
    rows: slice  # of the step
    query_ends: list[int]  # cumulative
    context_lengths: list[int]  # each chunk's own, its cached prefix included
    block_table: Tensor


class FusedAttention:
    def __init__(
        self, geometry: Geometry, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        _check_limits(geometry, dtype)
        self._spec = spec = geometry.attention
        self._num_blocks = num_blocks
        self._activation_dtype = geometry.weight_dtype
        self._device = device
        shape = num_blocks, BLOCK_SIZE, spec.num_kv_heads, spec.head_size
        # Zeros: nothing promises that a block's unwritten slots are masked before they are used.
        self._caches = [
            [torch.zeros(shape, dtype=dtype, device=device) for _ in ("keys", "values")]
            for _ in range(spec.num_layers)
        ]
        self._mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8).triu(1).to(device)

    def begin(self, plan: StepPlan) -> None:
        """Makes the plan's copies, and works out what all layers share."""
        for copy in plan.copies:
            for pair in self._caches:
                for cache in pair:
                    source = cache[copy.source, : copy.num_tokens]
                    cache[copy.destination, : copy.num_tokens].copy_(source)
        self._slots = self._integers(slots_of(plan.chunks, BLOCK_SIZE))
        table = self._spec.rope_table(torch.tensor(positions_of(plan.chunks)))
        # [1, tokens, 1, head_size]
        self._cos, self._sin = (
            half.repeat(1, 2)[None, :, None].to(self._device, self._activation_dtype)
            for half in table.chunk(2, dim=1)
        )
        self._calls = list(self._plan_calls(plan.chunks))

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        key_cache, value_cache = self._caches[layer]
        spec, dtype = self._spec, key_cache.dtype
        queries, keys, values = qkv.view(len(qkv), -1, spec.head_size).split_with_sizes(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        queries, keys, values = (
            (heads if heads.dtype == dtype else saturated(heads, dtype)).contiguous()
            for heads in (self._rotated(queries), self._rotated(keys), values)
        )
        torch_npu.npu_scatter_pa_kv_cache(
            keys, values, key_cache, value_cache, self._slots, cache_mode="Norm"
        )
        outputs: list[Tensor] = [
            torch_npu.npu_fused_infer_attention_score(
                queries[call.rows],
                key_cache.flatten(2),
                value_cache.flatten(2),
                atten_mask=self._mask,
                actual_seq_lengths=call.query_ends,
                actual_seq_lengths_kv=call.context_lengths,
                block_table=call.block_table,
                num_heads=spec.num_heads,
                num_key_value_heads=spec.num_kv_heads,
                scale=spec.scale,
                input_layout="TND",
                sparse_mode=_CAUSAL_FROM_THE_END,
                block_size=BLOCK_SIZE,
            )[0]
            for call in self._calls
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.flatten(1).to(qkv.dtype)

    def _rotated(self, heads: Tensor) -> Tensor:
        # The four-dimensional form is the one that every release documents.
        rotated: Tensor = torch_npu.npu_rotary_mul(heads.contiguous()[None], self._cos, self._sin)
        return rotated[0]

    def _plan_calls(self, chunks: list[Chunk]) -> Iterator[_Call]:
        first_row = 0
        for group in self._groups(chunks):
            ends = list(accumulate(chunk.num_tokens for chunk in group))
            tables = [blocks_of(chunk, BLOCK_SIZE) for chunk in group]
            width = max(map(len, tables))
            yield _Call(
                slice(first_row, first_row + ends[-1]),
                ends,
                [chunk.start + chunk.num_tokens for chunk in group],
                self._integers([table + [0] * (width - len(table)) for table in tables]),
            )
            first_row += ends[-1]

    def _groups(self, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """A call may list no more blocks than the pool has, and shared ones may count twice."""
        group: list[Chunk] = []
        num_listed = 0
        for chunk in chunks:
            num_listed += (count := len(blocks_of(chunk, BLOCK_SIZE)))
            if group and (num_listed > self._num_blocks or len(group) == _MAX_CHUNKS):
                yield group
                group, num_listed = [], count
            group.append(chunk)
        if group:
            yield group

    def _integers(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self._device)


def _check_limits(geometry: Geometry, dtype: torch.dtype) -> None:
    spec = geometry.attention
    group, width = spec.num_heads // spec.num_kv_heads, spec.num_kv_heads * spec.head_size
    limits = [
        (spec.head_size in _HEAD_SIZES, "a head size of 128 or 192", spec.head_size),
        (geometry.block_size == BLOCK_SIZE, f"--block-size {BLOCK_SIZE}", geometry.block_size),
        (dtype in (torch.float16, torch.bfloat16), "a KV cache of 16-bit floats", dtype),
        (group <= _MAX_GROUP, f"at most {_MAX_GROUP} query heads for each KV head", group),
        (width <= _MAX_CACHE_WIDTH, f"keys of at most {_MAX_CACHE_WIDTH} values", width),
        (
            spec.num_heads <= _MAX_ROTATED_HEADS,
            f"at most {_MAX_ROTATED_HEADS} heads",
            spec.num_heads,
        ),
    ]
    for is_met, wanted, given in limits:
        if not is_met:
            raise ValueError(f"torch-npu's paged attention needs {wanted}, got {given}")
