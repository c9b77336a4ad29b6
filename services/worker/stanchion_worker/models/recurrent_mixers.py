"""What hybrids have in place of attention: mixers that carry a state of a fixed size.

Ranks divide the heads. Where several ranks read one key head or group, each computes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

import msgspec
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.models.decoder import Attention, Decoder
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import (
    Activation,
    Convolution,
    DeltaRule,
    Linear,
    Norm,
    Projection,
    Rows,
    StateSpace,
    Unary,
)
from stanchion_worker.shard import Shard, scaled

Taps = Annotated[int, msgspec.Meta(ge=2)]  # of a convolution; one alone would carry no state


@dataclass(frozen=True)
class _Part:
    """One of the things that a product or a convolution computes side by side."""

    size: int
    own: range  # this rank's share of it


@dataclass(frozen=True, kw_only=True)
class _Recurrence:
    """Behind a convolution. The heads of a group share their keys."""

    num_heads: int
    num_groups: int
    key_size: int
    value_size: int
    num_taps: int
    activation: Activation

    def _divide(self, shard: Shard) -> tuple[range, _Part, _Part, _Part]:
        """This rank's groups, its keys, its values, and its share of one number for each head."""
        if self.num_heads % self.num_groups:
            raise StartupError(
                f"config.json gives a recurrent layer {self.num_heads} heads in "
                f"{self.num_groups} groups; the groups must be equal"
            )
        heads, groups = shard.heads(self.num_heads, self.num_groups)
        keys = _Part(self.num_groups * self.key_size, scaled(groups, self.key_size))
        values = _Part(self.num_heads * self.value_size, scaled(heads, self.value_size))
        return groups, keys, values, _Part(self.num_heads, heads)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_Recurrence):
    is_fused: bool  # two matrices, ordered by group, hold what four otherwise do

    def build(self, scope: Scope[Rows], config: Decoder) -> Attention[Rows]:
        ops, width = scope.ops, config.hidden_size
        groups, keys, values, scalars = self._divide(scope.shard)
        channels = [keys, keys, values]
        if self.is_fused:
            turns = self.num_groups
            *qkv, z = _projections(scope, "in_proj_qkvz", [*channels, values], width, turns=turns)
            b, a = _projections(scope, "in_proj_ba", [scalars, scalars], width, turns=turns)
        else:
            qkv = _projections(scope, "in_proj_qkv", channels, width)
            (z,) = _projections(scope, "in_proj_z", [values], width)
            (a,), (b,) = (_projections(scope, f"in_proj_{x}", [scalars], width) for x in "ab")
        project, gate = ops.linear(*qkv, a, b), _gate(scope, z)
        convolve = _convolution(scope, "conv1d", channels, self.num_taps, False, self.activation)
        rule = DeltaRule(
            num_key_heads=len(groups),
            key_size=self.key_size,
            value_size=self.value_size,
            rates=-_own_values(scope, "A_log", scalars).exp(),
            step_bias=_own_values(scope, "dt_bias", scalars),
        )
        recur = ops.delta_rule(scope.add_state(rule.state_size), rule)
        norms = [scope.norm("norm", self.value_size)] * len(scalars.own)
        normalise = ops.slice_norms(norms, config.rms_norm_eps)
        output = _output(scope, values, width, False)
        return lambda x: ops.multiply(normalise(recur(convolve(project(x)))), gate(x)), output


@dataclass(frozen=True, kw_only=True)
class Mamba2(_Recurrence):
    has_bias: bool  # in the products
    has_convolution_bias: bool
    step_limits: tuple[float, float]

    def build(self, scope: Scope[Rows], config: Decoder) -> Attention[Rows]:
        ops, width = scope.ops, config.hidden_size
        groups, keys, values, scalars = self._divide(scope.shard)
        channels = [values, keys, keys]
        z, *rest = _projections(
            scope, "in_proj", [values, *channels, scalars], width, self.has_bias
        )
        project, gate = ops.linear(*rest), _gate(scope, z)
        convolve = _convolution(
            scope, "conv1d", channels, self.num_taps, self.has_convolution_bias, self.activation
        )
        space = StateSpace(
            num_groups=len(groups),
            key_size=self.key_size,
            value_size=self.value_size,
            rates=-_own_values(scope, "A_log", scalars).exp(),
            step_bias=_own_values(scope, "dt_bias", scalars),
            skips=_own_values(scope, "D", scalars),
            step_limits=self.step_limits,
        )
        recur = ops.state_space(scope.add_state(space.state_size), space)
        normalise = self._group_norms(scope, groups, config.rms_norm_eps)
        output = _output(scope, values, width, self.has_bias)
        return lambda x: normalise(ops.multiply(recur(convolve(project(x))), gate(x))), output

    def _group_norms(self, scope: Scope[Rows], groups: range, epsilon: float) -> Unary[Rows]:
        whole = scope.norm("norm", self.num_heads * self.value_size)
        weights = whole.weight.chunk(self.num_groups)
        biases = [None] * len(weights) if whole.bias is None else whole.bias.chunk(len(weights))
        norms = [Norm(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        if scope.shard.num_ranks <= self.num_groups:
            return scope.ops.slice_norms(norms[groups.start : groups.stop], epsilon)

        def columns(shard: Shard) -> list[range]:
            _, _, values, _ = self._divide(shard)
            return [values.own]

        return scope.norms_across_ranks(norms, epsilon, columns)


def short_convolution(
    scope: Scope[Rows], width: int, num_taps: int, has_bias: bool
) -> Attention[Rows]:
    """A convolution between two gates. Ranks divide its channels."""
    ops, channels = scope.ops, _Part(width, scope.shard.part(width))
    parts = _projections(scope, "in_proj", [channels] * 3, width, has_bias)
    before, after, values = map(ops.linear, parts)
    convolve = _convolution(scope, "conv", [channels], num_taps, has_bias, None)
    output = _output(scope, channels, width, has_bias)
    return lambda x: ops.multiply(convolve(ops.multiply(before(x), values(x))), after(x)), output


def _own_values(scope: Scope[Any], name: str, part: _Part) -> Tensor:
    return scope.tensor(name, part.size)[part.own.start : part.own.stop]


def _own_rows(parts: Sequence[_Part], turns: int = 1) -> list[Sequence[int]]:
    """Of each part. With several turns, each turn holds an equal piece of every part."""
    sizes = [part.size // turns for part in parts]
    *starts, stride = accumulate(sizes, initial=0)
    return [
        range(start + part.own.start, start + part.own.stop)
        if turns == 1
        else [row // size * stride + start + row % size for row in part.own]
        for part, start, size in zip(parts, starts, sizes, strict=True)
    ]


def _projections(
    scope: Scope[Any],
    name: str,
    parts: Sequence[_Part],
    width: int,
    has_bias: bool = False,
    turns: int = 1,
) -> list[Projection]:
    shape = sum(part.size for part in parts), width
    return [
        scope.projection(name, shape, rows=rows, has_bias=has_bias)
        for rows in _own_rows(parts, turns)
    ]


def _convolution(
    scope: Scope[Rows],
    name: str,
    parts: Sequence[_Part],
    num_taps: int,
    has_bias: bool,
    activation: Activation | None,
) -> Unary[Rows]:
    count, own = sum(part.size for part in parts), [x for rows in _own_rows(parts) for x in rows]
    spec = Convolution(
        weight=scope.tensor(f"{name}.weight", count, 1, num_taps).squeeze(1)[own],
        bias=scope.tensor(f"{name}.bias", count)[own] if has_bias else None,
        activation=activation,
    )
    return scope.ops.convolution(scope.add_state(spec.state_size), spec)


def _gate(scope: Scope[Rows], projection: Projection) -> Unary[Rows]:
    project, silu = scope.ops.linear(projection), scope.ops.activation("silu")
    return lambda x: silu(project(x))


def _output(scope: Scope[Rows], inputs: _Part, width: int, has_bias: bool) -> Linear[Rows]:
    shape = width, inputs.size
    return scope.ops.linear(
        scope.projection("out_proj", shape, columns=inputs.own, has_bias=has_bias)
    )
