"""Latent attention by torch-npu. A layer caches its latents and their rotated parts apart.

Short chunks attend to the pages themselves, with the keys' matrix absorbed into their queries. That
costs over three times as much for each pair of tokens. So a long chunk expands its context to keys
and values instead, a piece at a time, and merges the pieces' results by their log-sum-exps.
"""

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.npu.pages import CAUSAL, NO_MASK, PAGE_SIZE, Call
from stanchion_worker.backends.npu.storage import PagedStorage, joined
from stanchion_worker.backends.transfers import upload
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Chunk

LATENT_SIZE, ROPE_SIZE = 512, 64  # the operation takes no others
_MAX_HEADS = 128
_MAX_SPAN_ROWS = 16
# Expanding a token costs as much as absorbing costs about 170 queries more.
_MAX_ABSORBED_TOKENS = 128
# Expanded heads must have this size and type.
_EXPANDED_SIZE, _EXPANDED_TYPE = 128, torch.bfloat16
_PIECE_HEADS = 2**19  # tokens times heads that are expanded at once
_MAX_PIECE_TOKENS = 2**16
_WITH_TOTALS = 1  # the `update_type` that also merges the log-sum-exps


@dataclass(frozen=True)
class _Prompt:
    rows: slice  # of the step
    # Pages, and how many of their tokens count. Only the last piece holds the rows' own.
    pieces: list[tuple[Tensor, int]]


class LatentAttention(PagedStorage):
    _calls: list[Call | _Prompt]  # type: ignore[assignment]
    expands = False  # see `can_expand`

    def attend(
        self, layer: int, queries: Tensor, latents: Tensor, key_up: Tensor, value_up: Tensor
    ) -> Tensor:
        """As `Operations.latent_attention`."""
        heads, size = torch.unflatten(queries, 1, (len(key_up), -1)), key_up.shape[1]
        plain = self._rope.sharpened(heads[..., :size])
        turned = self._as_cached(self._rope.queries(heads[..., size:]))
        latents = latents[:, None]
        self._write(layer, latents[..., :LATENT_SIZE], self._rope.keys(latents[..., LATENT_SIZE:]))
        outputs = []
        for call in self._calls:
            own = layer, plain[call.rows], turned[call.rows], key_up, value_up
            if isinstance(call, Call):
                outputs.append(self._absorbed(call, *own))
            else:
                outputs.append(self._expanded(call, *own))
        return joined(outputs).flatten(1)

    def _plan_calls(self, chunks: list[Chunk]) -> None:
        self._calls, row = [], 0
        for is_long, run in groupby(chunks, self._is_long):
            if is_long:
                for chunk in run:
                    self._calls.append(self._prompt(chunk, row))
                    row += chunk.num_tokens
            else:
                self._calls += self.paging.calls(self.paging.spans(run, _MAX_SPAN_ROWS), row)
                row = self._calls[-1].rows.stop

    def _is_long(self, chunk: Chunk) -> bool:
        return self.expands and chunk.num_tokens > _MAX_ABSORBED_TOKENS

    def _prompt(self, chunk: Chunk, first_row: int) -> _Prompt:
        own, end = chunk.start // PAGE_SIZE * PAGE_SIZE, chunk.start + chunk.num_tokens
        pieces = []
        for first, stop in pairwise([*range(0, own, _piece_tokens(self._spec)), own, end]):
            pages = np.array(self.paging.pages(chunk, first, stop), np.int32)
            pieces.append((upload(pages, self._mask.device), stop - first))
        return _Prompt(slice(first_row, first_row + chunk.num_tokens), pieces)

    def _absorbed(
        self,
        call: Call,
        layer: int,
        plain: Tensor,
        turned: Tensor,
        key_up: Tensor,
        value_up: Tensor,
    ) -> Tensor:
        num_rows, num_heads, _ = plain.shape
        heads = [self._as_cached(torch.bmm(plain.transpose(0, 1), key_up).transpose(0, 1)), turned]
        if num_spare := _padded(num_heads) - num_heads:
            heads = [functional.pad(each, (0, 0, 0, num_spare)) for each in heads]
        options: dict[str, Any]
        if len(call.lengths) == num_rows:  # lone rows may not have a mask
            heads = [each[:, :, None] for each in heads]
            options = {"input_layout": "BNSD_NBSD", "sparse_mode": NO_MASK}
        else:
            options = {"input_layout": "TND_NTD", "sparse_mode": CAUSAL, "atten_mask": self._mask}
            options["actual_seq_qlen"] = call.query_ends
        latents, ropes = (x.view(len(x), 1, PAGE_SIZE, -1) for x in self._layers[layer])
        self._note_call()
        mixed, _ = torch_npu.npu_fused_infer_attention_score_v2(
            heads[0],
            latents,
            latents,
            query_rope=heads[1],
            key_rope=ropes,
            actual_seq_kvlen=call.lengths,
            block_table=call.table,
            block_size=PAGE_SIZE,
            num_query_heads=num_heads + num_spare,
            num_key_value_heads=1,
            softmax_scale=self._spec.scale,
            **options,
        )
        by_head = mixed.view(-1, num_rows, LATENT_SIZE)[:num_heads].to(value_up.dtype)
        return torch.bmm(by_head, value_up.mT).transpose(0, 1)

    def _expanded(
        self,
        prompt: _Prompt,
        layer: int,
        plain: Tensor,
        turned: Tensor,
        key_up: Tensor,
        value_up: Tensor,
    ) -> Tensor:
        plain, *prefix, own = plain.contiguous(), *prompt.pieces
        num_rows, num_heads, size = plain.shape

        def attend(pages: Tensor, length: int, is_causal: bool) -> tuple[Tensor, Tensor]:
            latents, ropes = (
                x.index_select(0, pages).flatten(0, 1)[:length] for x in self._layers[layer]
            )
            keys, values = (
                functional.linear(latents[:, 0], x.flatten(0, 1)).view(length, num_heads, size)
                for x in (key_up, value_up)
            )
            output, totals = torch_npu.npu_fused_infer_attention_score(
                *(plain, keys, values),
                query_rope=turned,
                key_rope=ropes.repeat(1, num_heads, 1),
                atten_mask=self._mask if is_causal else None,
                sparse_mode=CAUSAL if is_causal else NO_MASK,
                actual_seq_lengths=[num_rows],
                actual_seq_lengths_kv=[length],
                num_heads=num_heads,
                num_key_value_heads=num_heads,
                scale=self._spec.scale,
                input_layout="TND",
                softmax_lse_flag=bool(prefix),
            )
            return output.view(-1, size), totals.flatten()

        merged, totals = attend(*own, is_causal=True)
        for piece in prefix:
            output, its_totals = attend(*piece, is_causal=False)
            merged, totals = torch_npu.npu_attention_update(
                [totals, its_totals], [merged.float(), output.float()], _WITH_TOTALS
            )
        return merged.view_as(plain).to(plain.dtype)


def obstacle(spec: AttentionSpec) -> str | None:
    """What the layer has that the operation does not take."""
    sizes = spec.latent_size, spec.head_size - LATENT_SIZE, 2 * len(spec.rope_frequencies)
    obstacles = {
        "an indexer": spec.indexer,
        f"latents other than {LATENT_SIZE} + {ROPE_SIZE} values": (
            sizes != (LATENT_SIZE, ROPE_SIZE, ROPE_SIZE)
        ),
        f"{spec.num_heads} heads": spec.num_heads > _MAX_HEADS,
        "a cap or a window beside its latents": spec.score_cap or spec.window,
    }
    return next((text for text, is_there in obstacles.items() if is_there), None)


def can_expand(key_up: Tensor, value_up: Tensor, cache_dtype: torch.dtype) -> bool:
    """Float16 would have to be rounded to bfloat16, so it is absorbed at any length."""
    is_sized = key_up.shape[1] == value_up.shape[1] == _EXPANDED_SIZE
    return is_sized and key_up.dtype == cache_dtype == _EXPANDED_TYPE


def unprofiled_bytes(geometry: Geometry) -> int:
    """The profiled step has neither a long prefix nor many short chunks."""
    spec = geometry.attention
    num_tokens = min(_piece_tokens(spec), geometry.context_length)
    piece = num_tokens * (spec.head_size + spec.num_heads * (2 * _EXPANDED_SIZE + ROPE_SIZE))
    # Queries as they are absorbed, arranged and padded, and their results.
    rows = 4 * geometry.max_step_tokens * _padded(spec.num_heads) * LATENT_SIZE
    return (piece + rows) * _EXPANDED_TYPE.itemsize


def _piece_tokens(spec: AttentionSpec) -> int:
    return min(_PIECE_HEADS // _padded(spec.num_heads), _MAX_PIECE_TOKENS)


def _padded(num_heads: int) -> int:
    return 1 << (num_heads - 1).bit_length()
