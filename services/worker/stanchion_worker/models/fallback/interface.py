"""Our entry in transformers' attention interface, which hands each call to the model's caller."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "stanchion"


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are [tokens, heads, head_size], with positions already applied."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    has_mask: bool
    options: Mapping[str, Any]


Attend = Callable[[AttentionCall], Tensor]

# Not an argument of the model: some do not pass their keywords on to their layers.
_attend: ContextVar[Attend] = ContextVar("attend")


def run(
    model: nn.Module, attend: Attend, token_ids: Tensor, positions: Tensor, **options: Any
) -> Tensor:
    """The logits of a step, whose chunks the model takes for a single sequence."""
    previous = _attend.set(attend)
    try:
        output = model(
            input_ids=token_ids[None], position_ids=positions[None], use_cache=False, **options
        )
    finally:
        _attend.reset(previous)
    logits: Tensor = output.logits[0]
    return logits


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    queries, keys, values = (x[0].transpose(0, 1) for x in (query, key, value))
    call = AttentionCall(
        queries,
        keys,
        values,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        has_mask=attention_mask is not None,
        options=options,
    )
    return _attend.get()(call)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
