"""A tower's attention, which transformers calls for one tile or one image: it needs no mask."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.base import Backend
from stanchion_worker.images.pacing import Pacer
from stanchion_worker.images.tower_weights import TowerWeights

# With "flash" in it, so that Pixtral builds no mask of all its patches by all.
_NAME = "stanchion_flash"


class TowerAttention:
    def __init__(self, weights: TowerWeights, backend: Backend[Any], pacer: Pacer) -> None:
        self._pacer = pacer
        self.arithmetic = f"torch {torch.__version__}"
        transformers.AttentionInterface.register(_NAME, _call)
        for module in weights.model.modules():
            if hasattr(module, "is_causal"):
                module.attend = self._by_torch
                module.config._attn_implementation = _NAME

    def _by_torch(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes [heads, patches, size], and gives [patches, heads, size]."""
        cost, parts = 2 * keys.numel(), []
        for some in torch.split(queries, max(self._pacer.budget // cost, 1), dim=1):
            self._pacer.spend(cost * some.shape[1])
            mixed = functional.scaled_dot_product_attention(some[None], keys[None], values[None])
            parts.append(mixed[0].transpose(0, 1))
        return torch.cat(parts)


def _call(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    ((queries,), (keys,), (values,)) = queries, keys, values  # a batch of one
    return module.attend(queries, keys, values)[None], None
