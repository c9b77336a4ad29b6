"""Draws on the device, as `portable.sampler` defines them, without ever waiting for it.

Ascend has no float64, and sorts and scans integers on its slow AI CPU, so all is in float32.
Weights are summed as whole numbers, which is exact in any order: a draw then does not depend on
how the device divides a batch. `npu_top_k_top_p` is not used, since it keeps every token that ties
with the k-th and takes no k above 1,024.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends import draw_tables
from stanchion_worker.backends.draw_tables import ALLOWS_ANY, IS_FINITE, LOGPROB, TOKEN_ID, TOP
from stanchion_worker.backends.draws import uniform
from stanchion_worker.backends.transfers import upload
from stanchion_worker.plan import Draw

_FLOAT = torch.finfo(torch.float32)
_EXACT_BITS = 24  # of the whole numbers that a float32 holds
_JUST_BELOW = 1 - 2.0**-22  # a factor that lowers any float32


def draw_all(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[draws, columns] for `read_outcomes`. Every token id is in the vocabulary."""
    num_top = min(max(draw.sampling.num_top_logprobs or 0 for draw in draws), logits.shape[1])
    batches = [
        _draw_batch(logits, draws[first : first + draw_tables.DRAWS_AT_ONCE], num_top)
        for first in range(0, len(draws), draw_tables.DRAWS_AT_ONCE)
    ]
    return batches[0] if len(batches) == 1 else torch.cat(batches)


def _draw_batch(logits: Tensor, draws: Sequence[Draw], num_top: int) -> Tensor:
    device = logits.device
    given = [-1 if draw.given_token_id is None else draw.given_token_id for draw in draws]
    rows, token_ids = upload(np.array([[draw.row for draw in draws], given], np.int32), device)
    scores = logits.index_select(0, rows)
    is_finite = scores.isfinite().all(1)
    allows_any = is_finite
    if min(given) < 0:
        chosen, allows_any = _choose(scores, draws)
        token_ids = token_ids.where(token_ids >= 0, chosen)
    del scores
    columns = {TOKEN_ID: token_ids, IS_FINITE: is_finite, ALLOWS_ANY: allows_any}
    outcomes = torch.stack([columns[index].float() for index in range(LOGPROB)], dim=1)
    logprobs = logits.new_zeros(len(draws), TOP - LOGPROB + 2 * num_top)
    if scored := [i for i, draw in enumerate(draws) if draw_tables.wants_logprobs(draw)]:
        own = upload(np.array(scored, np.int64), device)
        logprobs[own] = _logprobs(logits.index_select(0, rows[own]), token_ids[own], num_top)
    return torch.cat([outcomes, logprobs], dim=1)


def _choose(scores: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """Each draw's token, and whether any was allowed. It overwrites the scores."""
    _adjust(scores, draws)
    _mask(scores, draws)
    highest, chosen = scores.amax(1, keepdim=True), scores.argmax(1).int()
    if any(map(draw_tables.is_random, draws)):
        table = np.array([_chances(draw) for draw in draws], np.float32).T[..., None].copy()
        temperatures, least, points = upload(table, scores.device)
        exponents = (scores - highest).div_(temperatures.abs())
        is_out = exponents < least
        if any(map(draw_tables.is_truncated, draws)):
            is_out |= _is_truncated(scores, temperatures, draws)
        drawn = _find_share(exponents.exp_().masked_fill_(is_out, 0), points)
        chosen = drawn.where(temperatures > 0, chosen[:, None])[:, 0]
    # A row with NaN may have given any number.
    return chosen.clamp(0, scores.shape[1] - 1), highest[:, 0] > -math.inf


def _chances(draw: Draw) -> tuple[float, float, float]:
    """The temperature, or -1 if nothing is left to chance; the log of min-p; the random point."""
    if not draw_tables.is_random(draw):
        return -1, 0, 0
    temperature, min_p = draw.sampling.temperature, draw.sampling.min_p
    return max(temperature, _FLOAT.tiny), math.log(min_p) if min_p else -math.inf, uniform(draw)


def _adjust(scores: Tensor, draws: Sequence[Draw]) -> None:
    """Applies biases and penalties, to just the tokens that have any."""
    if (table := draw_tables.adjustments(draws, scores.shape[1])) is None:
        return
    table[2] = table[2].clip(_FLOAT.tiny, _FLOAT.max)
    flat, places = scores.view(-1), upload(table[0].astype(np.int64), scores.device)
    biases, divisors, deductions = upload(table[1:].astype(np.float32), scores.device)
    biased = flat[places] + biases
    adjusted = torch.where(biased > 0, biased / divisors, biased * divisors) - deductions
    flat[places] = adjusted.clamp(_FLOAT.min, _FLOAT.max)


def _mask(scores: Tensor, draws: Sequence[Draw]) -> None:
    if not (masks := [draw.mask for draw in draws if draw.mask is not None]):
        return
    device, numbers = scores.device, count(1)
    table = upload(np.stack([np.full_like(masks[0], -1), *masks]), device)
    own = np.array([0 if draw.mask is None else next(numbers) for draw in draws], np.int32)
    words = table.index_select(0, upload(own, device))
    is_banned = (words[..., None] & _bits(device)) == 0
    scores.masked_fill_(is_banned.flatten(1)[:, : scores.shape[1]], -math.inf)


def _is_truncated(scores: Tensor, temperatures: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Which tokens top-k and top-p leave out. Only the rows that have either are sorted."""
    device, vocab_size = scores.device, scores.shape[1]
    cut = {i: draw.sampling for i, draw in enumerate(draws) if draw_tables.is_truncated(draw)}
    own = upload(np.array(list(cut), np.int64), device)
    counts = [min(x.top_k, vocab_size) if x.top_k > 0 else vocab_size for x in cut.values()]
    table = np.array([counts, [x.top_p for x in cut.values()]], np.float32)
    top_k, top_p = upload(table[..., None], device)
    ids = torch.arange(vocab_size, dtype=torch.float32, device=device)

    ranked, order = scores.index_select(0, own).sort(dim=1, descending=True, stable=True)
    weights = (ranked - ranked[:, :1]).div_(temperatures[own]).exp_().masked_fill_(ids >= top_k, 0)
    # A token that brings the sum to exactly top-p is the last.
    last = _find_share(weights, top_p * _JUST_BELOW).where(top_p < 1, top_k.int() - 1).long()
    # The score and the id of each draw's last token. Among equal scores, lower ids come first.
    edges = scores.new_full((len(draws), 2), -math.inf)
    edges[own] = torch.cat([ranked.gather(1, last), order.gather(1, last).float()], dim=1)
    lowest, last_id = edges.chunk(2, dim=1)
    return (scores < lowest) | ((scores == lowest) & (ids > last_id))


def _find_share(weights: Tensor, shares: Tensor) -> Tensor:
    """[rows, 1]: where the running sum first passes that share of the total.

    It finds a block and then a place in it, so that only short rows are scanned.
    """
    num_rows, width = weights.shape
    size = 1 << -(-(width - 1).bit_length() // 2)
    blocks = functional.pad(weights, (0, -width % size)).view(num_rows, -1, size)
    ends = _summed(_summed(blocks, _total)[..., 0], _running)
    target = shares.clamp(max=_JUST_BELOW) * ends[:, -1:]
    block = _count_reached(ends, target)
    rest = target - ends.masked_fill(ends > target, 0).amax(1, keepdim=True)
    inside = blocks.gather(1, block.long()[..., None].expand(-1, -1, size))[:, 0]
    ends = _summed(inside, _running)
    place = _count_reached(ends, rest.minimum(ends[:, -1:] * _JUST_BELOW))
    return (block * size + place).clamp(max=width - 1)


def _count_reached(ends: Tensor, target: Tensor) -> Tensor:
    reached = (ends <= target).sum(1, keepdim=True, dtype=torch.float32)
    return reached.int().clamp(max=ends.shape[1] - 1)


def _summed(weights: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
    """Along the last axis. Each weight is two whole numbers, whose sums a float32 holds exactly."""
    unit = 2.0 ** (_EXACT_BITS - (weights.shape[-1] - 1).bit_length())
    step = (weights.amax(-1, keepdim=True) / unit).clamp(min=_FLOAT.tiny * unit)
    scaled = weights / step
    high = scaled.floor()
    low = scaled.sub_(high).mul_(unit).round_()
    return (add(high) + add(low) / unit) * step


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _running(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def _logprobs(logits: Tensor, token_ids: Tensor, num_top: int) -> Tensor:
    """An outcome's columns from `LOGPROB` on."""
    highest = logits.amax(1, keepdim=True)
    log_total = _total((logits - highest).exp_()).log()
    columns = logits.gather(1, token_ids.long()[:, None]) - highest - log_total
    if not num_top:
        return columns
    # Not topk, which orders equal logits as it likes; in 16 bits many are equal.
    ranked, order = (x[:, :num_top] for x in logits.sort(dim=1, descending=True, stable=True))
    pairs = torch.stack([order.float(), ranked - highest - log_total], dim=2)
    return torch.cat([columns, pairs.flatten(1)], dim=1)


@cache
def _bits(device: torch.device) -> Tensor:
    return upload((np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32), device)
