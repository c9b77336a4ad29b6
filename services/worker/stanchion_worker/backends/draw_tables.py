"""The host's side of sampling on a device: tables of what to adjust, and of what came of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion_shared.wire.sequences import TokenLogprobs
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED
from stanchion_worker.plan import Draw, DrawFailure, Sample

DRAWS_AT_ONCE = 256  # bounds the temporaries, each as wide as the vocabulary
# The columns of an outcome. From `TOP` on, the likeliest tokens alternate with their logprobs.
TOKEN_ID, IS_FINITE, ALLOWS_ANY, LOGPROB, TOP = range(5)


def read_outcomes(outcomes: NDArray[Any], draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
    return [_read(outcome, draw) for outcome, draw in zip(outcomes.tolist(), draws, strict=True)]


def adjustments(draws: Sequence[Draw], vocab_size: int) -> NDArray[np.float64] | None:
    """[4, tokens]: the index into all scores, the bias, the repetition penalty, the deduction."""
    columns = [
        _adjustments(draw, row * vocab_size)
        for row, draw in enumerate(draws)
        if draw.sampling.logit_bias or draw.prompt_ids or draw.output_counts
    ]
    return np.hstack(columns) if columns else None


def is_random(draw: Draw) -> bool:
    return draw.given_token_id is None and draw.sampling.temperature > 0


def is_truncated(draw: Draw) -> bool:
    return is_random(draw) and (draw.sampling.top_k > 0 or draw.sampling.top_p < 1)


def wants_logprobs(draw: Draw) -> bool:
    return draw.given_token_id is not None or draw.sampling.num_top_logprobs is not None


def _read(outcome: list[float], draw: Draw) -> Sample | DrawFailure:
    if not outcome[IS_FINITE]:
        return DrawFailure(NOT_FINITE)
    if draw.given_token_id is None and not outcome[ALLOWS_ANY]:
        return DrawFailure(NOTHING_ALLOWED)
    if not wants_logprobs(draw):
        return Sample(int(outcome[TOKEN_ID]))
    pairs = outcome[TOP : TOP + 2 * (draw.sampling.num_top_logprobs or 0)]
    top = list(zip(map(int, pairs[::2]), pairs[1::2], strict=True))
    return Sample(int(outcome[TOKEN_ID]), TokenLogprobs(outcome[LOGPROB], top))


def _adjustments(draw: Draw, offset: int) -> NDArray[np.float64]:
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
