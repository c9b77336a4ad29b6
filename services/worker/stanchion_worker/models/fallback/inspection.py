"""Finds out, by running it, what each of a model's attention layers needs."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.errors import UnsuitableError
from stanchion_worker.models.fallback.float32 import compute_in_float32, sharing_copy
from stanchion_worker.models.fallback.interface import AttentionCall
from stanchion_worker.models.fallback.masks import window_of
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Window

_NUM_TOKENS = 4
_HEAD_UNIT = 16  # the native kernels take multiples of this
_EXPERT = re.compile(r"\.experts\.")  # which may get every token of a short text by chance
_APPLIED_OPTIONS = {"sliding_window", "softcap", "s_aux"}
_IDLE_OPTIONS = {"dropout", "position_ids", "cache_position", "logits_to_keep"}


@dataclass(frozen=True)
class Inspection:
    layers: tuple[AttentionSpec, ...]  # one for each call of the attention interface
    sinks: tuple[Tensor | None, ...]
    vocab_size: int
    called: set[str]  # whereas another module's weights may be read directly
    by_token: set[str]  # those of them that are given one row for each token, in order
    dtype: torch.dtype  # of the weights


def inspect_model(model: Any, dtype: torch.dtype, context_length: int) -> Inspection:
    model = sharing_copy(model)  # a pass in 16 bits may round a buffer for good
    compute_in_float32(model)
    interface.select(model, interface.WITH_MASKS)
    calls: list[AttentionCall] = []
    called: dict[nn.Module, bool] = {}  # whether always by token

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        shapes = [x.shape[:-1] for x in inputs if isinstance(x, Tensor)]
        is_by_token = shapes in ([(_NUM_TOKENS,)], [(1, _NUM_TOKENS)])
        called[module] = is_by_token and called.get(module, True)

    def attend_to_itself(call: AttentionCall) -> Tensor:
        _check_call(call)
        calls.append(call)
        return call.values.repeat_interleave(call.queries.shape[1] // call.values.shape[1], dim=1)

    positions = torch.arange(_NUM_TOKENS)
    hook = nn.modules.module.register_module_forward_pre_hook(note)
    with hook, torch.inference_mode():
        logits = interface.run(model, attend_to_itself, positions + 10, positions)
    if not calls:
        raise UnsuitableError(interface.NOT_USED)
    windows = [window_of(call.mask) for call in calls]
    _check_stated_windows(model.config.get_text_config(), calls, windows, context_length)
    return Inspection(
        layers=tuple(_spec(call, x, calls[0]) for call, x in zip(calls, windows, strict=True)),
        sinks=tuple(_sinks(call) for call in calls),
        vocab_size=logits.shape[1],
        called={name for name, module in model.named_modules() if module in called},
        by_token={
            name
            for name, module in model.named_modules()
            if called.get(module) and not _EXPERT.search(name)
        },
        dtype=dtype,
    )


def _check_call(call: AttentionCall) -> None:
    # Such an option may take effect only in a long text, as an indexer's choice of keys does.
    for name, value in call.options.items():
        is_data = isinstance(value, Tensor | int | float) and not isinstance(value, bool)
        if is_data and name not in _APPLIED_OPTIONS | _IDLE_OPTIONS:
            raise UnsuitableError(f"gives its attention `{name}`, which paged attention cannot use")
    if not len(call.queries) == len(call.keys) == _NUM_TOKENS:
        raise UnsuitableError("attends with other than one query and one key for each token")


def _check_stated_windows(
    config: Any, calls: list[AttentionCall], windows: list[Window | None], context_length: int
) -> None:
    """A window that is named but is in no mask may be applied where we cannot see it."""
    sizes = [window.size if window else None for window in windows]
    named = [call.options.get("sliding_window") for call in calls]
    doubts = [min(x, size or x) for x, size in zip(named, sizes, strict=True) if x and x != size]
    if not any(sizes) and set(getattr(config, "layer_types", None) or [""]) != {"full_attention"}:
        fields = inspect.signature(type(config)).parameters.keys()
        doubts += [getattr(config, x) for x in fields & {"sliding_window", "attention_chunk_size"}]
    if (size := min(filter(None, doubts), default=context_length)) < context_length:
        raise UnsuitableError(
            f"names a window of {size} tokens that its masks do not match; give --max-model-len "
            f"{size}, within which that makes no difference"
        )


def _spec(call: AttentionCall, window: Window | None, first: AttentionCall) -> AttentionSpec:
    """Heads are padded with zeros. All take the first's scale, to make few groups."""
    size = max(call.keys.shape[2], call.values.shape[2])
    size += -size % _HEAD_UNIT
    return AttentionSpec(
        num_heads=call.queries.shape[1],
        num_kv_heads=call.keys.shape[1],
        head_size=size,
        rope_frequencies=(),  # the model applies its positions itself
        custom_scale=None if first.scale == size**-0.5 else first.scale,
        score_cap=call.options.get("softcap"),
        window=window,
    )


def _sinks(call: AttentionCall) -> Tensor | None:
    sinks: Tensor | None = call.options.get("s_aux")
    return None if sinks is None else sinks.flatten().to(torch.float32, copy=True)
