"""Our entry in transformers' attention interface, which hands each call to the model's caller."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from stanchion_worker.models.fallback.masks import labelled_mask

# The names that a model's attention is set to. One that is served builds no masks.
WITHOUT_MASKS = "stanchion"
WITH_MASKS = "stanchion_with_masks"

NOT_USED = "does not use transformers' attention interface"


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are [tokens, heads, head_size], with positions already applied."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    mask: Tensor | None
    options: Mapping[str, Any]


Attend = Callable[[AttentionCall], Tensor]

# Not an argument of the model: some do not pass their keywords on to their layers.
_attend: ContextVar[Attend] = ContextVar("attend")


def select(model: nn.Module, implementation: str) -> None:
    """Unlike `set_attn_implementation`, which leaves alone a model whose source it doubts."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation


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
        mask=attention_mask,
        options=options,
    )
    return _attend.get()(call)[None], None


AttentionInterface.register(WITHOUT_MASKS, _attention)
AttentionInterface.register(WITH_MASKS, _attention)
AttentionMaskInterface.register(WITH_MASKS, labelled_mask)
