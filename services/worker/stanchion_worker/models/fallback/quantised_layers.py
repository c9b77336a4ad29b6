"""Loads a quantised checkpoint into transformers' plain model, with its weights still packed.

transformers' own loaders would want a GPU and further packages, or else widen the whole model.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from stanchion_worker.models.fallback.errors import UnsuitableError
from stanchion_worker.models.fallback.linear_layers import is_plain_linear, matrix_of
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.source import FLOAT_TYPES, Source


def read_quantised_model(
    config: Any, weights: WeightReader, *, trust_remote_code: bool, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Like `from_pretrained`, with its report. Quantised layers get a `stored_weight`."""
    for each in (config, config.get_text_config()):
        for name in ("quantization_config", "compression_config"):
            vars(each).pop(name, None)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, trust_remote_code=trust_remote_code
        )
    source, stored = weights.source, {}
    modules = _quantised_modules(source)
    tensors = _float_tensors(source, modules)
    for name, module in outline.named_modules():
        own = next((x for x in _spellings(name, outline) if x in modules), None)
        if own and is_plain_linear(module):
            num_outputs, num_inputs = matrix_of(module).shape
            stored[name] = weights.weight(own, (num_outputs, num_inputs))
            # It takes no memory, and tells the model's code the size and the type.
            tensors[f"{own}.weight"] = torch.zeros((), dtype=weights.dtype).expand_as(module.weight)
        elif own and isinstance(module, nn.Embedding):
            shape = module.num_embeddings, module.embedding_dim
            tensors[f"{own}.weight"] = weights.floats(own, shape, weights.dtype)
    model, report = type(outline).from_pretrained(
        None, config=config, state_dict=tensors, **options
    )
    unread = [
        name
        for name, entry in source.entries.items()
        if entry.type not in FLOAT_TYPES and f"{name.rpartition('.')[0]}.weight" not in tensors
    ]
    if unread and report["missing_keys"]:
        raise UnsuitableError(
            f"lacks the tensor {min(report['missing_keys'])} in floats. Only a built-in family "
            f"reads quantised tensors outside plain linear layers, such as {min(unread)}; use the "
            "16-bit checkpoint"
        )
    for name, weight in stored.items():
        model.get_submodule(name).stored_weight = weight
    return model, report


def widen_layers_not_called(model: Any, called: set[str], dtype: torch.dtype) -> None:
    """The model's code may read their weights directly."""
    for name, module in model.named_modules():
        if hasattr(module, "stored_weight") and name not in called:
            module.weight.data = torch.empty(module.weight.shape, dtype=dtype)
            matrix_of(module).copy_(vars(module).pop("stored_weight").dequantised(dtype))


def _quantised_modules(source: Source) -> set[str]:
    return {
        module
        for module in {name.rpartition(".")[0] for name in source.entries}
        if (matrix := source.matrix(module)) and source.entries[matrix].type not in FLOAT_TYPES
    }


def _float_tensors(source: Source, quantised: set[str]) -> dict[str, Tensor]:
    return {
        name: entry.load()
        for name, entry in source.entries.items()
        if entry.type in FLOAT_TYPES
        if name.rpartition(".")[0] not in quantised or name.endswith(".bias")
    }


def _spellings(module: str, model: Any) -> tuple[str, ...]:
    """A checkpoint may be of the base model alone, or of a wrapper around it."""
    inner = module.removeprefix(f"{model.base_model_prefix}.")
    return module, inner, f"model.language_model.{inner}"
