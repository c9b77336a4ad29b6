"""Draws on the device, as `portable.sampler` defines them, without ever waiting for it.

The random point of each draw comes from the host.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.backends.cuda.kernels import sampling as kernels
from stanchion_worker.backends.draw_tables import (
    DRAWS_AT_ONCE,
    LOGPROB,
    TOKEN_ID,
    TOP,
    adjustments,
    is_random,
    is_truncated,
    wants_logprobs,
)
from stanchion_worker.backends.draws import uniform
from stanchion_worker.backends.transfers import upload
from stanchion_worker.plan import Draw

_LEAST_PIECE = 2048
_LARGEST = torch.finfo(torch.float32).max


def draw_all(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[draws, columns] in float64, for `read_outcomes`. Every token id is in the vocabulary."""
    num_top = min(max(draw.sampling.num_top_logprobs or 0 for draw in draws), logits.shape[1])
    outcomes = logits.new_zeros(len(draws), TOP + 2 * num_top, dtype=torch.float64)
    for first in range(0, len(draws), DRAWS_AT_ONCE):
        batch = slice(first, first + DRAWS_AT_ONCE)
        _draw_batch(logits.contiguous(), draws[batch], outcomes[batch])
    return outcomes


def _draw_batch(logits: Tensor, draws: Sequence[Draw], outcomes: Tensor) -> None:
    device, vocab_size = logits.device, logits.shape[1]
    piece = max(triton.next_power_of_2(vocab_size) // kernels.MAX_PIECES.value, _LEAST_PIECE)
    grid = len(draws), triton.cdiv(vocab_size, piece)
    sizes = {"VOCAB_SIZE": vocab_size, "PIECE": piece, "num_warps": 8}
    settings = upload(_settings(draws, vocab_size), device)
    scores, maxima = logits.new_empty(len(draws), vocab_size), logits.new_empty(grid)
    flaws, masses = (logits.new_empty(grid, dtype=each) for each in (torch.int32, torch.long))
    masks = [draw.mask for draw in draws if draw.mask is not None]
    words = upload(np.stack(masks), device) if masks else flaws  # which is then not read

    kernels.allow[grid](logits, settings, words, scores, flaws, **sizes)
    _adjust(scores, draws)
    kernels.find_highest[grid](scores, maxima, **sizes)
    if truncated := [i for i, draw in enumerate(draws) if is_truncated(draw)]:
        kernels.weigh[grid](scores, settings, maxima, masses, HEEDS_MIN_P=False, **sizes)
        own = _integers(truncated, device)
        ranked, order = scores[own].sort(dim=1, descending=True, stable=True)
        kernels.truncate[(len(own),)](own, ranked, order, settings, masses, **sizes)
    if any(map(is_random, draws)):
        kernels.weigh[grid](scores, settings, maxima, masses, HEEDS_MIN_P=True, **sizes)
    kernels.pick[(len(draws),)](
        scores, settings, flaws, maxima, masses, outcomes, outcomes.stride(0), **sizes
    )

    if scored := [i for i, draw in enumerate(draws) if wants_logprobs(draw)]:
        own, rows = _integers([(i, draws[i].row) for i in scored], device).T
        token_ids, num_top = outcomes[own, TOKEN_ID].long(), (outcomes.shape[1] - TOP) // 2
        outcomes[:, LOGPROB:][own] = _logprobs(logits[rows], token_ids, num_top)


def _settings(draws: Sequence[Draw], vocab_size: int) -> NDArray[np.float64]:
    """In the order that the kernels name them."""
    rows, masks = [], count()
    for draw in draws:
        sampling, given = draw.sampling, draw.given_token_id
        top_k = min(sampling.top_k, vocab_size) if sampling.top_k > 0 else vocab_size
        sources = draw.row, -1 if draw.mask is None else next(masks), -1 if given is None else given
        chance = (
            (sampling.temperature, sampling.min_p, uniform(draw)) if is_random(draw) else (0,) * 3
        )
        rows.append(
            (*sources, *chance, top_k, sampling.top_p if sampling.top_p < 1 else 2, -np.inf, 0)
        )
    return np.array(rows, np.float64)


def _adjust(scores: Tensor, draws: Sequence[Draw]) -> None:
    """Applies biases and penalties, to just the tokens that have any and are allowed."""
    if (table := adjustments(draws, scores.shape[1])) is not None:
        places, biases, divisors, deductions = upload(table, scores.device)
        flat, places = scores.view(-1), places.long()
        biased = flat[places] + biases
        adjusted = torch.where(biased > 0, biased / divisors, biased * divisors) - deductions
        flat[places] = adjusted.clamp(-_LARGEST, _LARGEST).where(biased.isfinite(), biased).float()


def _logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> Tensor:
    """An outcome's columns from `LOGPROB` on."""
    logprobs = logits.double().log_softmax(dim=1)
    columns = [logprobs.gather(1, token_ids[:, None])]
    if num_top:
        # Not topk, which orders equal logits as it likes; in 16 bits many are equal.
        top = logits.argsort(dim=1, descending=True, stable=True)[:, :num_top]
        columns.append(torch.stack([top.double(), logprobs.gather(1, top)], dim=2).flatten(1))
    return torch.cat(columns, dim=1)


def _integers(values: Sequence[int] | Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    return upload(np.array(values, np.int64), device)
