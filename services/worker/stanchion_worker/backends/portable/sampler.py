"""The definition of a draw, written for reading. Other samplers are tested against it."""

import numpy as np
from numpy.typing import NDArray

from stanchion_shared.wire.sequences import Sampling, TokenLogprobs
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED, uniform
from stanchion_worker.plan import Draw, DrawFailure, Sample

Scores = NDArray[np.float32]
TokenIds = NDArray[np.intp]

_LARGEST = float(np.finfo(np.float32).max)


def sample_row(logits: Scores, draw: Draw) -> Sample | DrawFailure:
    if not np.isfinite(logits).all():
        return DrawFailure(NOT_FINITE)
    token_id = draw.given_token_id
    if token_id is None:
        allowed = _allowed(draw, len(logits))
        if not len(allowed):
            return DrawFailure(NOTHING_ALLOWED)
        scores = _adjusted(logits, draw)[allowed]
        token_id = int(allowed[_choose(scores, draw.sampling, uniform(draw))])
    num_top = draw.sampling.num_top_logprobs
    if num_top is None and draw.given_token_id is None:
        return Sample(token_id)
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = [(int(token), float(logprobs[token])) for token in _likeliest(logits, num_top or 0)]
    return Sample(token_id, TokenLogprobs(float(logprobs[token_id]), top))


def _allowed(draw: Draw, vocab_size: int) -> TokenIds:
    if draw.mask is None:
        return np.arange(vocab_size)
    octets = draw.mask.astype("<i4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, count=vocab_size, bitorder="little"))


def _adjusted(logits: Scores, draw: Draw) -> Scores:
    sampling = draw.sampling
    scores = logits.astype(np.float64)
    scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    seen = list({*draw.prompt_ids, *draw.output_counts})
    penalty = sampling.repetition_penalty
    with np.errstate(over="ignore"):
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    counts = np.array(list(draw.output_counts.values()))
    scores[list(draw.output_counts)] -= (
        sampling.frequency_penalty * counts + sampling.presence_penalty
    )
    return scores.clip(-_LARGEST, _LARGEST).astype(np.float32)


def _choose(scores: Scores, sampling: Sampling, point: float) -> int:
    if sampling.temperature == 0:
        return int(scores.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((scores.astype(np.float64) - scores.max()) / sampling.temperature)
    kept = np.arange(len(scores))
    if sampling.top_k > 0 or sampling.top_p < 1:
        kept = _likeliest(scores, sampling.top_k if sampling.top_k > 0 else len(scores))
    if sampling.top_p < 1:
        mass = weights[kept].cumsum()
        kept = kept[: mass.searchsorted(sampling.top_p * mass[-1]) + 1]
    kept = np.sort(kept[weights[kept] >= sampling.min_p])
    mass = weights[kept].cumsum()
    return int(kept[mass.searchsorted(point * mass[-1], side="right")])


def _likeliest(scores: Scores, count: int) -> TokenIds:
    """Highest score first, and among equals the lowest id."""
    count = min(count, len(scores))
    if not count:
        return np.arange(0)
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
