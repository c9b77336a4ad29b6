"""A tower's attention, which transformers calls for one tile or one image: it needs no mask."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from stanchion_worker.backends.base import Backend
from stanchion_worker.images.pacing import ROW_UNIT, Pacer

log = logging.getLogger(__name__)

# Queries, keys and values, each [heads, patches, size]. The result is [patches, heads, size].
_Inputs = tuple[Tensor, Tensor, Tensor]

# With "flash" in it, so that Pixtral builds no mask of all its patches by all.
_NAME = "stanchion_flash"
_PROBE_SHAPE = 2, 203, 72
_TOLERANCE = 0.002


class TowerAttention:
    def __init__(self, backend: Backend[Any], pacer: Pacer) -> None:
        self._pacer = pacer
        self._kernel: Callable[..., Tensor] | None = None
        if make_kernel := getattr(backend, "attention_on_tensors", None):
            self._kernel = make_kernel()
            self._check_kernel()
        self.arithmetic = f"torch {torch.__version__}{'' if self._kernel else ', with attention'}"

    def serve(self, model: nn.Module) -> None:
        transformers.AttentionInterface.register(_NAME, _call)
        module: Any
        for module in model.modules():
            if hasattr(module, "is_causal"):
                module.attend = self._attend
                module.config._attn_implementation = _NAME

    def _attend(self, inputs: _Inputs) -> Tensor:
        if self._kernel is None:
            return self._by_torch(*inputs)
        pacer, queries = self._pacer, inputs[0]
        pacer.spend(2 * queries.numel() * queries.shape[1])
        return self._kernel(inputs, pacer.budget, pacer.pause)

    def _by_torch(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        cost, parts = 2 * keys.numel(), []
        for some in torch.split(queries, max(self._pacer.budget // cost, ROW_UNIT), dim=1):
            self._pacer.spend(cost * some.shape[1])
            mixed = functional.scaled_dot_product_attention(some[None], keys[None], values[None])
            parts.append(mixed[0].transpose(0, 1))
        return torch.cat(parts)

    def _check_kernel(self) -> None:
        generator = torch.Generator().manual_seed(0)
        queries, keys, values = torch.randn(3, *_PROBE_SHAPE, generator=generator)
        expected = self._by_torch(queries, keys, values)
        error = (self._attend((queries, keys, values)) - expected).abs().max()
        if not error <= _TOLERANCE * expected.abs().max():
            log.warning(
                "the vision tower's attention failed its self-check (it differs from torch's by "
                "%.2g); torch's stands in, which is slower and can vary with --threads",
                error,
            )
            self._kernel = None


def _call(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    (queries,), (keys,), (values,) = queries, keys, values  # a batch of one
    return module.attend((queries, keys, values))[None], None
