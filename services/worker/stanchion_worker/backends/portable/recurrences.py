"""The recurrences in plain torch, as matrix products over a few tokens of several sequences.

Each is a `Recurrence` once it has its spec. Both of those with a matrix `S` for a state come to

    S = decay * S + outer(key, update);  result = query @ S

so a result is the first state and the updates so far, each decayed by the tokens in between.
"""

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.portable.activations import ACTIVATIONS
from stanchion_worker.operations import Convolution, DeltaRule, StateSpace

_UNIT_EPSILON = 1e-6


def convolve(spec: Convolution, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    (num_chunks, num_tokens, _), (channels, taps) = x.shape, spec.weight.shape
    inputs = torch.cat([states.view(num_chunks, taps - 1, channels), x[..., :channels]], dim=1)
    mixed = (inputs.unfold(1, taps, 1) * spec.weight).sum(3)
    if spec.bias is not None:
        mixed += spec.bias
    if spec.activation:
        mixed = ACTIVATIONS[spec.activation](mixed)
    return inputs[:, num_tokens:].flatten(1), torch.cat([mixed, x[..., channels:]], dim=2)


def apply_delta_rule(spec: DeltaRule, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    num_heads, key_width = len(spec.rates), spec.num_key_heads * spec.key_size
    queries, keys, values, a, b = x.split_with_sizes(
        [key_width, key_width, num_heads * spec.value_size, num_heads, num_heads], dim=2
    )
    queries, keys = (_unit(_by_head(each, spec.key_size, num_heads)) for each in (queries, keys))
    decays = _Decays(spec.rates * functional.softplus(a + spec.step_bias))
    matrices = states.view(len(x), num_heads, spec.key_size, spec.value_size)
    strengths = _by_head(b.sigmoid(), 1, num_heads)
    recalled = decays.since_start * (keys @ matrices)
    updates = strengths * (_by_head(values, spec.value_size, num_heads) - recalled)
    if x.shape[1] > 1:  # a key also recalls the updates before its own
        overlaps = strengths * decays.between * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    matrices, results = _scan(matrices, queries * spec.key_size**-0.5, keys, updates, decays)
    return matrices.flatten(1), results.transpose(1, 2).flatten(2)


def scan_state_space(spec: StateSpace, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    num_heads, key_width = len(spec.rates), spec.num_groups * spec.key_size
    values, keys, queries, dt = x.split_with_sizes(
        [num_heads * spec.value_size, key_width, key_width, num_heads], dim=2
    )
    values = _by_head(values, spec.value_size, num_heads)
    steps = functional.softplus(dt + spec.step_bias).clamp(*spec.step_limits)
    matrices, results = _scan(
        states.view(len(x), num_heads, spec.key_size, spec.value_size),
        _by_head(queries, spec.key_size, num_heads),
        _by_head(keys, spec.key_size, num_heads),
        _by_head(steps, 1, num_heads) * values,
        _Decays(spec.rates * steps),
    )
    results += spec.skips[:, None, None] * values
    return matrices.flatten(1), results.transpose(1, 2).flatten(2)


class _Decays:
    def __init__(self, logarithms: Tensor) -> None:
        """Of each token's own decay: [chunks, tokens, heads]."""
        own = logarithms.mT[..., None]
        self.since_start = own.cumsum(2).exp()  # [chunks, heads, tokens, 1]
        # [chunks, heads, to, from]. Each is summed anew: a difference of two sums would cancel.
        self.between = own.expand(-1, -1, -1, own.shape[2]).tril(-1).cumsum(2).exp().tril()


def _scan(
    matrices: Tensor, queries: Tensor, keys: Tensor, updates: Tensor, decays: _Decays
) -> tuple[Tensor, Tensor]:
    results = decays.since_start * (queries @ matrices)
    results += (decays.between * (queries @ keys.mT)) @ updates
    added = (keys.mT * decays.between[:, :, -1:]) @ updates
    return added.addcmul_(decays.since_start[:, :, -1:], matrices), results


def _by_head(x: Tensor, size: int, num_heads: int) -> Tensor:
    """[chunks, heads, tokens, size]. If there are too few, neighbouring heads share one."""
    parts = torch.unflatten(x, 2, (-1, size)).transpose(1, 2)
    return parts.repeat_interleave(num_heads // parts.shape[1], dim=1)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _UNIT_EPSILON).rsqrt()
