"""Finds out, by running it, what a model's attention needs."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.interface import AttentionCall
from stanchion_worker.operations import AttentionSpec


class UnsuitableError(Exception):
    """Says what the model does, as the end of a sentence that starts with "it"."""


@dataclass(frozen=True)
class Inspection:
    layers: tuple[AttentionSpec, ...]
    vocab_size: int
    windows: set[int]
    called: set[str]  # whereas another module's weights may be read directly
    dtype: torch.dtype  # of the weights


@torch.inference_mode()
def inspect_model(model: nn.Module, dtype: torch.dtype) -> Inspection:
    calls: list[AttentionCall] = []
    called: set[nn.Module] = set()

    def attend_to_itself(call: AttentionCall) -> Tensor:
        calls.append(call)
        return call.values.repeat_interleave(call.queries.shape[1] // call.values.shape[1], dim=1)

    positions = torch.arange(4)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        logits = interface.run(model, attend_to_itself, positions + 10, positions)
    windows = {window for call in calls if (window := call.options.get("sliding_window"))}
    names = {name for name, module in model.named_modules() if module in called}
    layers = (_attention_spec(calls),) * len(calls)
    return Inspection(layers, logits.shape[1], windows, names, dtype)


def _attention_spec(calls: list[AttentionCall]) -> AttentionSpec:
    if not calls:
        raise UnsuitableError("does not use transformers' attention interface")
    first = calls[0]
    _, num_heads, head_size = first.queries.shape
    for call in calls:
        # These two can take effect only with long texts or large scores, which no short test has.
        if call.has_mask:
            raise UnsuitableError("makes an attention mask of its own")
        if call.options.get("softcap") is not None:
            raise UnsuitableError("caps its attention scores")
        shapes = call.queries.shape, call.keys.shape, call.values.shape
        if shapes != (first.queries.shape, first.keys.shape, first.keys.shape) or head_size % 2:
            raise UnsuitableError("has attention heads of an odd size, or of several shapes")
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=first.keys.shape[1],
        head_size=head_size,
        rope_frequencies=(0.0,) * (head_size // 2),  # the model applies its positions itself
        custom_scale=None if first.scale == head_size**-0.5 else first.scale,
    )
