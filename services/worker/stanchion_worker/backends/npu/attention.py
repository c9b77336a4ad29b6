"""Paged attention by torch-npu: one operation for prompts, cached prefixes and decoding alike.

Its masks are causal, so the rows of a two-way run are computed again in torch, on the same pages.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.npu.pages import BAND, CAUSAL, PAGE_SIZE, Call
from stanchion_worker.backends.npu.storage import PagedStorage, joined
from stanchion_worker.backends.portable.attention import Context, context_of, mix
from stanchion_worker.backends.slots import open_runs
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Chunk

SINK_TYPE = torch.bfloat16
_HEAD_UNIT = 16
_MAX_HEAD_SIZE = 256  # the TND layout is known to refuse 512; the self-check judges the rest
_MAX_SINK_HEAD_SIZE = 128
_MAX_HEADS = 256
_MAX_GROUP = 64
_MAX_CACHE_WIDTH = 65_535


class FusedAttention(PagedStorage):
    _runs: Sequence[Context] = ()

    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        spec = self._spec
        queries, keys, values = qkv.view(len(qkv), -1, spec.head_size).split_with_sizes(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        self._write(layer, self._rope.keys(keys), values)
        return self.attend(layer, queries, sinks)

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        """To what the layer has cached."""
        heads = queries.view(len(queries), self._spec.num_heads, self._spec.head_size)
        heads = self._as_cached(self._rope.queries(heads))
        outputs = [self._call(call, layer, heads[call.rows], sinks) for call in self._calls]
        output = joined(outputs)
        for run in self._runs:
            keys, values = (
                cache.index_select(0, run.blocks).flatten(0, 1)[run.slots]
                for cache in self._layers[layer]
            )
            for rows, visible in run.parts(self._spec.num_heads):
                output[rows] = mix(self._spec, heads[rows], keys, values, visible, sinks)
        return output.flatten(1).to(queries.dtype)

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        count = len(keys_and_values)
        self._slots = self.paging.slots([Chunk(0, count, block_table)])
        heads = keys_and_values.reshape(count, 2, self._spec.num_kv_heads, self._spec.head_size)
        self._write(layer, *heads.unbind(1))

    def begin_padded(self, chunks: list[Chunk], num_rows: int) -> list[int]:
        self._runs = ()
        return super().begin_padded(chunks, num_rows)

    def _plan_calls(self, chunks: list[Chunk]) -> None:
        self._calls = list(self.paging.calls(self.paging.spans(chunks, sys.maxsize)))
        self._runs = list(self._two_way_contexts(chunks)) if self._spec.sees_ahead else ()

    def _two_way_contexts(self, chunks: list[Chunk]) -> Iterator[Context]:
        row = 0
        for chunk in chunks:
            for start, end in open_runs(chunk):
                pages = self.paging.pages(chunk, 0, end)
                run = Chunk(start, end - start, pages, two_way_runs=((start, end),))
                first_row = row + start - chunk.start
                yield context_of(self._spec, run, first_row, PAGE_SIZE, self.paging.device)
            row += chunk.num_tokens

    def _call(self, call: Call, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        spec, caches = self._spec, [cache.flatten(2) for cache in self._layers[layer]]
        options: dict[str, Any] = {
            "input_layout": "TND",
            "atten_mask": self._mask,
            "sparse_mode": CAUSAL,
            "block_table": call.table,
            "block_size": PAGE_SIZE,
            "num_key_value_heads": spec.num_kv_heads,
        }
        if spec.window and not spec.window.is_fixed:  # a fixed one begins with its span's pages
            options |= {"sparse_mode": BAND, "pre_tokens": spec.window.size - 1, "next_tokens": 0}
        self._note_call()
        output: Tensor
        if sinks is None:
            output, _ = torch_npu.npu_fused_infer_attention_score(
                queries,
                *caches,
                actual_seq_lengths=call.query_ends,
                actual_seq_lengths_kv=call.lengths,
                num_heads=spec.num_heads,
                scale=spec.scale,
                **options,
            )
        else:  # only the second version takes them
            output, _ = torch_npu.npu_fused_infer_attention_score_v2(
                queries,
                *caches,
                actual_seq_qlen=call.query_ends,
                actual_seq_kvlen=call.lengths,
                num_query_heads=spec.num_heads,
                softmax_scale=spec.scale,
                learnable_sink=sinks.to(SINK_TYPE),
                **options,
            )
        return output


def obstacle(spec: AttentionSpec, dtype: torch.dtype, has_sinks: bool) -> str | None:
    """What the layer has that the operation does not take."""
    size, window = spec.head_size, spec.window
    obstacles = {
        f"heads of size {size}": size % _HEAD_UNIT or size > _MAX_HEAD_SIZE,
        f"{spec.num_heads} heads over {spec.num_kv_heads} KV heads": (
            spec.num_heads > min(_MAX_HEADS, _MAX_GROUP * spec.num_kv_heads)
            or spec.num_kv_heads * size > _MAX_CACHE_WIDTH
        ),
        "a cap on its scores": spec.score_cap is not None,
        "chunks that are not whole pages": window and window.is_fixed and window.size % PAGE_SIZE,
        f"sinks beside heads of size {size} in {dtype}": (
            has_sinks and (dtype != SINK_TYPE or size > _MAX_SINK_HEAD_SIZE)
        ),
    }
    return next((text for text, is_there in obstacles.items() if is_there), None)
