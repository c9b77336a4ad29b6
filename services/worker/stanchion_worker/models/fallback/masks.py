"""Tells which window a layer's mask stands for, from the rule that transformers builds it by.

A short text shows nothing of a long window, and a long context has too many pairs of positions to
try. But a rule that is the same code around the same values as a window's is that window at every
position.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from stanchion_worker.models.fallback.errors import UnsuitableError
from stanchion_worker.plan import Window

_RULE = "stanchion_rule"  # an attribute, so that no mask that is derived from another has it


@dataclass(frozen=True)
class _Rule:
    sees: Callable[..., Any]  # given the positions of a query and a key
    size: int | None
    padding: Tensor | None
    values: Tensor  # of the mask as it was built


def labelled_mask(**arguments: Any) -> Tensor:
    """The mask that the model's own attention would get, with the rule that it came from."""
    arguments["allow_is_bidirectional_skip"] = False
    mask = masking_utils.eager_mask(**arguments)
    size, padding = arguments.get("local_size"), arguments.get("attention_mask")
    setattr(mask, _RULE, _Rule(arguments["mask_function"], size, padding, mask.clone()))
    return mask


def window_of(mask: Tensor | None) -> Window | None:
    rule: _Rule | None = getattr(mask, _RULE, None)
    if mask is None or rule is None or not torch.equal(mask, rule.values):
        raise UnsuitableError("makes an attention mask of its own, or adds a bias to it")
    if not mask[0, 0, 0, -1]:
        raise UnsuitableError("is not causal: a token attends to later ones")
    rules: dict[Window | None, object] = {None: masking_utils.causal_mask_function}
    if size := rule.size:
        no_padding = torch.zeros(1)
        rules[Window(size)] = masking_utils.sliding_window_causal_mask_function(size)
        rules[Window(size, True)] = masking_utils.chunked_causal_mask_function(size, no_padding)
    if rule.padding is None or rule.padding.all():
        for window, sees in rules.items():
            if _is_same(rule.sees, sees):
                return window
    raise UnsuitableError("masks its attention by a rule that is no sliding or fixed window")


def _is_same(x: Any, y: Any) -> bool:
    if type(x) is not type(y):
        return False
    if isinstance(x, FunctionType):
        return x.__code__ is y.__code__ and _is_same(_enclosed(x), _enclosed(y))
    if isinstance(x, tuple):
        return len(x) == len(y) and all(map(_is_same, x, y))
    return bool(x.tolist() == y.tolist() if isinstance(x, Tensor) else x == y)


def _enclosed(function: FunctionType) -> tuple[object, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
