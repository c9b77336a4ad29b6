"""What a model computes when transformers alone runs it, module by module."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.float32 import compute_in_float32, sharing_copy

LOGITS = "the logits"

Trace = dict[str, Tensor]  # [sequences, tokens, width] by module, in the order of computing

_TRACED_WIDTH = 256  # of a wider output, evenly spaced columns are kept
_NUDGE = 1e-6  # a few roundings to float32
# Models differ a thousandfold in how much they amplify rounding, so each is allowed this many
# times what the nudge does to it.
_MARGIN = 20
_MIN_TOLERANCE = 5e-5


@dataclass(frozen=True)
class Expected:
    rows: Tensor  # [tokens, width]
    tolerance: float = 0.0

    def errors(self, actual: Tensor, first: int = 0) -> Tensor:
        """For each row, relative to its own size, so that small weights hide nothing."""
        sizes, own = self.rows.norm(dim=1), slice(first, first + len(actual))
        sizes = sizes.clamp(min=float(sizes.median()) or 1.0)
        errors: Tensor = (actual - self.rows[own]).norm(dim=1) / sizes[own]
        return errors


class OwnPass:
    """With the model's own attention, masks and positions."""

    def __init__(self, model: nn.Module) -> None:
        self._model = sharing_copy(model)
        interface.select(self._model, "eager")
        compute_in_float32(self._model)
        self._model.get_input_embeddings().register_forward_hook(_nudge_second_sequence)
        takes = inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if "cache" in takes else "past_key_values"

    def __call__(self, token_ids: list[int], start: int = 0) -> dict[str, Expected]:
        """Tokens from `start` on attend only to one another, so that far ones cost no more."""
        batch = torch.tensor([token_ids, token_ids])
        options: dict[str, Any] = {"use_cache": False}
        if start:
            options = {
                "use_cache": True,
                "position_ids": torch.arange(start, start + len(token_ids)).expand_as(batch),
                self._cache_keyword: _SkippedPrefix(self._model.config, start),
            }
        outputs = trace(
            self._model, batch.shape, lambda: self._model(input_ids=batch, **options).logits
        )
        expected = {}
        for name, (plain, nudged) in outputs.items():
            noise = float(Expected(plain).errors(nudged).max())
            expected[name] = Expected(plain, max(_MIN_TOLERANCE, _MARGIN * noise))
        return expected


def trace(model: nn.Module, shape: tuple[int, ...], run: Callable[[], Tensor]) -> Trace:
    """The outputs that have a row for each token. `shape` is the token ids'."""
    outputs: Trace = {}

    def keep(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        x = output[0] if isinstance(output, tuple) and output else output
        if isinstance(x, Tensor) and x.is_floating_point() and x.shape[:-1] == shape:
            outputs[name] = x[..., :: x.shape[-1] // _TRACED_WIDTH + 1].float().clone()

    hooks = [each.register_forward_hook(partial(keep, n)) for n, each in model.named_modules()]
    logits = run()
    for hook in hooks:
        hook.remove()
    return outputs | {LOGITS: logits}


def _nudge_second_sequence(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
    noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(0))
    noise[0] = 0
    return embedded * (1 + _NUDGE * noise)


class _SkippedPrefix(DynamicCache):
    """Counts tokens that it does not hold, as the cache of a sliding window does."""

    def __init__(self, config: Any, num_tokens: int) -> None:
        super().__init__(config=config)
        self._num_skipped = num_tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._num_skipped + super().get_seq_length(layer_idx)

    def get_mask_sizes(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        num_keys, first = super().get_mask_sizes(*arguments, **keywords)
        return num_keys, first + self._num_skipped
