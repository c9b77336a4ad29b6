"""Draws on the device, as `portable.sampler` defines them, without ever waiting for it.

The random point of each draw comes from the host. Weights are summed as integers, in units of
2^-40 of the largest: a GPU's running sum of floats differs from run to run, and this one depends
on neither the run nor the other rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion_shared.wire.sequences import Sampling, TokenLogprobs
from stanchion_worker.backends.cuda.transfers import upload
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED, uniform
from stanchion_worker.plan import Draw, DrawFailure, Sample

_ROWS_AT_ONCE = 64  # bounds the temporaries, each as wide as the vocabulary
_WEIGHT_UNITS = 2.0**40
_LARGEST = torch.finfo(torch.float32).max

# The columns of an outcome. From `_TOP` on, the likeliest tokens alternate with their logprobs.
TOKEN_ID, _IS_FINITE, _ALLOWS_ANY, _LOGPROB, _TOP = range(5)


def draw_all(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[draws, columns] in float64, for `read_outcomes`. Every token id is in the vocabulary."""
    num_top = min(max(draw.sampling.num_top_logprobs or 0 for draw in draws), logits.shape[1])
    outcomes = logits.new_zeros(len(draws), _TOP + 2 * num_top, dtype=torch.float64)
    for first in range(0, len(draws), _ROWS_AT_ONCE):
        batch = slice(first, first + _ROWS_AT_ONCE)
        _draw_batch(logits, draws[batch], outcomes[batch])
    return outcomes


def read_outcomes(outcomes: NDArray[Any], draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
    return [_read(outcome, draw) for outcome, draw in zip(outcomes.tolist(), draws, strict=True)]


def _read(outcome: list[float], draw: Draw) -> Sample | DrawFailure:
    if not outcome[_IS_FINITE]:
        return DrawFailure(NOT_FINITE)
    if draw.given_token_id is None and not outcome[_ALLOWS_ANY]:
        return DrawFailure(NOTHING_ALLOWED)
    if not _wants_logprobs(draw):
        return Sample(int(outcome[TOKEN_ID]))
    pairs = outcome[_TOP : _TOP + 2 * (draw.sampling.num_top_logprobs or 0)]
    top = list(zip(map(int, pairs[::2]), pairs[1::2], strict=True))
    return Sample(int(outcome[TOKEN_ID]), TokenLogprobs(outcome[_LOGPROB], top))


def _draw_batch(all_logits: Tensor, draws: Sequence[Draw], outcomes: Tensor) -> None:
    device = all_logits.device
    logits = all_logits[_integers([draw.row for draw in draws], device)]
    scores = logits.nan_to_num()  # a copy, in which a row that has failed can do no harm
    _adjust(scores, draws)
    _mask(scores, draws)
    highest, token_ids = scores.max(dim=1)  # the lowest id among equals

    if random := [i for i, draw in enumerate(draws) if _is_random(draw)]:
        rows = _integers(random, device)
        token_ids[rows] = _choose(scores[rows], highest[rows], [draws[i] for i in random])
    if given := [
        (i, d.given_token_id) for i, d in enumerate(draws) if d.given_token_id is not None
    ]:
        rows, given_ids = _integers(given, device).T
        token_ids[rows] = given_ids
    outcomes[:, TOKEN_ID] = token_ids
    outcomes[:, _IS_FINITE] = logits.isfinite().all(dim=1)
    outcomes[:, _ALLOWS_ANY] = highest.isfinite()

    if scored := [i for i, draw in enumerate(draws) if _wants_logprobs(draw)]:
        rows = _integers(scored, device)
        num_top = (outcomes.shape[1] - _TOP) // 2
        outcomes[:, _LOGPROB:][rows] = _logprobs(logits[rows], token_ids[rows], num_top)


def _adjust(scores: Tensor, draws: Sequence[Draw]) -> None:
    """Applies biases and penalties, to just the tokens that have any."""
    columns = [
        _adjustments(draw, row * scores.shape[1])
        for row, draw in enumerate(draws)
        if draw.sampling.logit_bias or draw.prompt_ids or draw.output_counts
    ]
    if columns:
        places, biases, divisors, deductions = upload(np.hstack(columns), scores.device)
        flat, places = scores.view(-1), places.long()
        biased = flat[places] + biases
        adjusted = torch.where(biased > 0, biased / divisors, biased * divisors) - deductions
        flat[places] = adjusted.clamp(-_LARGEST, _LARGEST).float()


def _adjustments(draw: Draw, offset: int) -> NDArray[np.float64]:
    """[4, tokens]: the index into the scores, the bias, the repetition penalty, the deduction."""
    sampling = draw.sampling
    biased, prompted, generated = (
        np.fromiter(ids, np.int64, len(ids))
        for ids in (sampling.logit_bias, draw.prompt_ids, draw.output_counts)
    )
    token_ids = np.unique(np.concatenate([biased, prompted, generated]))
    table = np.zeros((4, len(token_ids)))
    table[0], table[2] = token_ids + offset, 1
    table[1, token_ids.searchsorted(biased)] = list(sampling.logit_bias.values())
    for seen in (prompted, generated):
        table[2, token_ids.searchsorted(seen)] = sampling.repetition_penalty
    counts = np.array(list(draw.output_counts.values()))
    deductions = sampling.frequency_penalty * counts + sampling.presence_penalty
    table[3, token_ids.searchsorted(generated)] = deductions
    return table


def _mask(scores: Tensor, draws: Sequence[Draw]) -> None:
    masks = {row: draw.mask for row, draw in enumerate(draws) if draw.mask is not None}
    if masks:
        rows = _integers(list(masks), scores.device)
        words = upload(np.stack(list(masks.values())), scores.device)
        shifts = torch.arange(32, dtype=torch.int32, device=scores.device)
        bits = (words[:, :, None] >> shifts & 1).flatten(1)[:, : scores.shape[1]]
        scores[rows] = scores[rows].masked_fill_(bits == 0, -torch.inf)


def _choose(scores: Tensor, highest: Tensor, draws: Sequence[Draw]) -> Tensor:
    device = scores.device
    settings = np.array([(d.sampling.temperature, d.sampling.min_p, uniform(d)) for d in draws])
    temperatures, min_ps, points = upload(settings, device).chunk(3, dim=1)
    # NaN arises where the mask allows nothing.
    exact = scores.double().sub_(highest[:, None]).div_(temperatures).exp_().nan_to_num_(0.0)
    weights = (exact * _WEIGHT_UNITS).long()
    if truncated := [
        i for i, d in enumerate(draws) if d.sampling.top_k > 0 or d.sampling.top_p < 1
    ]:
        rows = _integers(truncated, device)
        samplings = [draws[i].sampling for i in truncated]
        weights[rows] = _truncated(weights[rows], scores[rows], samplings)
    mass = weights.masked_fill_(exact < min_ps, 0).cumsum(dim=1)
    total = mass[:, -1:]
    targets = torch.minimum((points * total).long(), total - 1)
    return torch.searchsorted(mass, targets, right=True)[:, 0]


def _truncated(weights: Tensor, scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Zeroes the weights outside top-k, and then those outside top-p."""
    vocab_size = weights.shape[1]
    limits = [
        (min(s.top_k, vocab_size) if s.top_k > 0 else vocab_size, s.top_p if s.top_p < 1 else 2.0)
        for s in samplings
    ]
    top_ks, top_ps = upload(np.array(limits, np.float64), weights.device).chunk(2, dim=1)
    order = scores.argsort(dim=1, descending=True, stable=True)
    ranks = torch.arange(vocab_size, device=weights.device)
    ranked = weights.gather(1, order).masked_fill_(ranks >= top_ks.long(), 0)
    mass = ranked.cumsum(dim=1)
    enough = (top_ps * mass[:, -1:]).ceil().long().clamp_(min=1)
    return weights.scatter_(1, order, ranked.masked_fill_(mass - ranked >= enough, 0))


def _logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> Tensor:
    """An outcome's columns from `_LOGPROB` on."""
    logprobs = logits.double().log_softmax(dim=1)
    columns = [logprobs.gather(1, token_ids[:, None])]
    if num_top:
        # Not topk, which orders equal logits as it likes; in 16 bits many are equal.
        top = logits.argsort(dim=1, descending=True, stable=True)[:, :num_top]
        columns.append(torch.stack([top.double(), logprobs.gather(1, top)], dim=2).flatten(1))
    return torch.cat(columns, dim=1)


def _is_random(draw: Draw) -> bool:
    return draw.given_token_id is None and draw.sampling.temperature > 0


def _wants_logprobs(draw: Draw) -> bool:
    return draw.given_token_id is not None or draw.sampling.num_top_logprobs is not None


def _integers(values: Sequence[int] | Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    return upload(np.array(values, np.int64), device)
