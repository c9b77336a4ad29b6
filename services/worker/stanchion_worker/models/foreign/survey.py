"""Finds out, by running it, what a model's attention needs and whether paging suits the model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stanchion_worker.models.foreign import interface
from stanchion_worker.models.foreign.interface import AttentionCall
from stanchion_worker.models.operations import AttentionSpec

_UNSUPPORTED_OPTIONS = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "sinks": "has attention sinks",
    "position_bias": "adds a bias to its attention scores",
    "alibi": "adds a bias to its attention scores",
}
_ORDER = [2, 0, 3, 1]
_TOLERANCE = 0.02  # relative to the largest value: a few roundings to bfloat16


class UnsuitableError(Exception):
    """Says what the model does, as the end of a sentence that starts with "it"."""


@dataclass(frozen=True)
class Survey:
    attention: AttentionSpec
    vocab_size: int
    windows: set[int]
    called: set[nn.Module]  # whereas another module's weights may be read directly


@torch.inference_mode()
def survey(model: nn.Module) -> Survey:
    for module in model.modules():
        rope_types = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_types or "longrope" in rope_types:
            raise UnsuitableError("changes its rope with the length, which would spoil the cache")
    called: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        calls, logits = _run_without_context(model, sorted(_ORDER))
    attention = _attention_spec(calls)

    # With attention taken out, a token's results may depend only on its id and its position.
    shuffled_calls, shuffled_logits = _run_without_context(model, _ORDER)
    pairs = [(a.keys, b.keys) for a, b in zip(calls, shuffled_calls, strict=True)]
    for straight, shuffled in [*pairs, (logits, shuffled_logits)]:
        if (straight[_ORDER] - shuffled).abs().max() > _TOLERANCE * straight.abs().max():
            raise UnsuitableError(
                "mixes tokens outside attention, or ignores the positions that it is given"
            )
    windows = {window for call in calls if (window := call.options.get("sliding_window"))}
    return Survey(attention, logits.shape[1], windows, called)


def _run_without_context(model: nn.Module, order: list[int]) -> tuple[list[AttentionCall], Tensor]:
    calls: list[AttentionCall] = []

    def attend_to_itself(call: AttentionCall) -> Tensor:
        calls.append(call)
        return call.values.repeat_interleave(call.queries.shape[1] // call.values.shape[1], dim=1)

    positions = torch.tensor(order)
    return calls, interface.run(model, attend_to_itself, positions + 10, positions)


def _attention_spec(calls: list[AttentionCall]) -> AttentionSpec:
    if not calls:
        raise UnsuitableError("does not use transformers' attention interface")
    first = calls[0]
    _, num_heads, head_size = first.queries.shape
    for call in calls:
        if not call.is_causal:
            raise UnsuitableError("is not causal")
        if call.has_mask:
            raise UnsuitableError("makes an attention mask of its own")
        for option, complaint in _UNSUPPORTED_OPTIONS.items():
            if call.options.get(option) is not None:
                raise UnsuitableError(complaint)
        shapes = call.queries.shape, call.keys.shape, call.values.shape
        if shapes != (first.queries.shape, first.keys.shape, first.keys.shape) or head_size % 2:
            raise UnsuitableError("has attention heads of an odd size, or of several shapes")
    return AttentionSpec(
        num_layers=len(calls),
        num_heads=num_heads,
        num_kv_heads=first.keys.shape[1],
        head_size=head_size,
        rope_frequencies=(0.0,) * (head_size // 2),  # the model applies its positions itself
        custom_scale=None if first.scale == head_size**-0.5 else first.scale,
    )
