"""A layer is a few sublayers, each of which adds its result to the hidden states."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows, Unary


class Sublayer(NamedTuple, Generic[Rows]):
    """`output(mix(norm(x)), x)`"""

    norm: Unary[Rows]
    mix: Unary[Rows] | None  # attention or a recurrence: the only part in which rows meet
    output: Linear[Rows]


def sublayer(
    scope: Scope[Rows],
    norm: Unary[Rows],
    mix: Unary[Rows] | None,
    output: Linear[Rows],
    after: Unary[Rows] | None = None,
) -> Sublayer[Rows]:
    """Sums the ranks' outputs. `after`, a norm or a scale, comes before the residual is added."""
    summed = scope.summed(output)
    if after is None:
        return Sublayer(norm, mix, summed)

    def finish(x: Rows, residual: Rows | None = None, /) -> Rows:
        result = after(summed(x))
        return result if residual is None else scope.ops.add(residual, result)

    return Sublayer(norm, mix, finish)


def chain(
    sublayers: Sequence[Sublayer[Rows]], logit_rows: Unary[Rows] | None = None
) -> Unary[Rows]:
    """Given `logit_rows`, it drops the other rows as soon as they have been cached."""
    last = next((each for each in reversed(sublayers) if each.mix), None)

    def apply(hidden: Rows) -> Rows:
        for each in sublayers:
            x = each.mix(each.norm(hidden)) if each.mix else each.norm(hidden)
            if logit_rows and each is last:
                hidden, x = logit_rows(hidden), logit_rows(x)
            hidden = each.output(x, hidden)
        return hidden

    return apply
