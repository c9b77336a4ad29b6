"""Finds a rank's part of an MLP or of a layer's experts, however they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stanchion_worker.adapters.sites import Site, Spellings
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Excerpt, FeedForward, Projection
from stanchion_worker.shard import WHOLE
from stanchion_worker.weights.stacks import Stack
from stanchion_worker.weights.weight import ALL


@dataclass(frozen=True)
class MlpLayout:
    """The names of the modules. A gate that has the name of `up` is the first half of it."""

    gate: str | None = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    is_interleaved: bool = False  # in a stack of experts, the rows of gate and up take turns


SEPARATE = MlpLayout()
NUMBERED = MlpLayout("w1", "w3", "w2")
UNGATED = MlpLayout(gate=None)


def read_mlp(
    scope: Scope[Any], layout: MlpLayout, shape: tuple[int, int], has_bias: bool
) -> FeedForward:
    """`shape` is that of `up`: [inner size, width]."""
    inner_size, width = shape
    own, first = scope.shard.part(inner_size), inner_size if layout.gate == layout.up else 0

    def inward(name: str, offset: int) -> Projection:
        rows = range(own.start + offset, own.stop + offset)
        return scope.projection(name, (first + inner_size, width), rows=rows, has_bias=has_bias)

    return FeedForward(
        inward(layout.gate, 0) if layout.gate else None,
        inward(layout.up, first),
        scope.projection(layout.down, (width, inner_size), columns=own, has_bias=has_bias),
    )


def read_experts(
    scope: Scope[Any], layout: MlpLayout, count: int, shape: tuple[int, int], has_bias: bool
) -> Iterator[FeedForward]:
    """Each is a module of its own, unless the checkpoint has them stacked in two tensors."""
    source, held = scope.weights.source, scope.shard.experts(count)
    if held:
        scope = replace(scope, shard=WHOLE)
    own = held or range(count)
    for names in (
        (layout.up, layout.down),
        _stack_names(layout),
    ):
        inward, outward = (Stack(source, scope.prefix + name) for name in names)
        if inward.matrix or outward.matrix:
            return _unstacked(scope, layout, (inward, outward), (count, *shape), own, has_bias)
    # Quantisers take stacks apart, and give the modules the usual names in any family.
    if layout.gate and source.matrix(f"{scope.prefix}experts.0.{SEPARATE.gate}"):
        layout = SEPARATE
    return (read_mlp(scope.child(f"experts.{i}"), layout, shape, has_bias) for i in own)


def expert_sites(
    scope: Scope[Any], layout: MlpLayout, count: int, shape: tuple[int, int]
) -> Iterator[Spellings]:
    """What adapters call the matrices that `read_experts` finds, in `adapt_experts`' order."""
    (inner_size, width), held = shape, scope.shard.experts(count)
    part = (WHOLE if held else scope.shard).part(inner_size)
    gate, up, own = _stacked_rows(layout, inner_size, part)
    inward, outward = _stack_names(layout)
    stacked = inner_size * (2 if layout.gate else 1), width

    def spellings(index: int, role: str, alone: Excerpt, stack: str, within: Excerpt) -> Spellings:
        names = (f"{scope.prefix}experts.{index}.{getattr(x, role)}" for x in (SEPARATE, NUMBERED))
        in_stack = Site(scope.prefix + stack, within, expert=(index, count))
        return *(Site(name, alone) for name in names), in_stack

    for index in held or range(count):
        for role, rows in [("gate", gate)] * bool(layout.gate) + [("up", up)]:
            yield spellings(
                index, role, Excerpt(shape, own, ALL), inward, Excerpt(stacked, rows, ALL)
            )
    down = Excerpt((width, inner_size), ALL, own)
    yield from (spellings(index, "down", down, outward, down) for index in held or range(count))


def _stack_names(layout: MlpLayout) -> tuple[str, str]:
    """In transformers."""
    return "experts.gate_up_proj" if layout.gate else "experts.up_proj", "experts.down_proj"


def _stacked_rows(layout: MlpLayout, inner_size: int, part: range) -> tuple[slice, slice, slice]:
    """Where a part of the inner size lies among an expert's gates, its `up`, and on its own."""
    gate = up = own = slice(part.start, part.stop)
    if layout.is_interleaved:
        gate, up = (slice(2 * part.start + turn, 2 * part.stop, 2) for turn in (0, 1))
    elif layout.gate:
        up = slice(inner_size + part.start, inner_size + part.stop)
    return gate, up, own


def _unstacked(
    scope: Scope[Any],
    layout: MlpLayout,
    stacks: tuple[Stack, Stack],
    shape: tuple[int, int, int],
    indices: range,
    has_bias: bool,
) -> Iterator[FeedForward]:
    (inward, outward), (count, inner_size, width) = stacks, shape
    shapes = {inward: (inner_size * (2 if layout.gate else 1), width), outward: (width, inner_size)}
    # Some publishers store [inputs, outputs]. With a gate, at most one of the two can be square.
    is_transposed = any(stack.is_transposed(size) for stack, size in shapes.items())

    def projection(stack: Stack, index: int, rows: slice, columns: slice = ALL) -> Projection:
        weights = replace(scope.weights, source=stack.expert(index, count, is_transposed))
        module, size = f"{stack.name}.{index}", shapes[stack]
        weight = weights.weight(module, size).part(rows, columns)
        bias = None if columns.start else weights.bias(module, size, rows, has_bias)
        return Projection(weight, bias, module)

    gate, up, own = _stacked_rows(layout, inner_size, scope.shard.part(inner_size))
    for index in indices:
        yield FeedForward(
            projection(inward, index, gate) if layout.gate else None,
            projection(inward, index, up),
            projection(outward, index, ALL, own),
        )
