"""Makes transformers' model without its text part, and finds its tensors in a checkpoint."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.initialization import no_init_weights

from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.checkpoint.text_part import is_of_tower
from stanchion_worker.operations import Projection
from stanchion_worker.runner import WeightType
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.registry import open_weights
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats

PRODUCTS = (nn.Linear, nn.Conv2d, nn.Conv3d)  # a convolution's patches never overlap here

_WRAPPERS = re.compile(r"^(model\.)?(language_model\.)?|(?<=vision_tower\.)vision_model\.")
_SCHEME_OPERATIONS = {Quantised: "quantised_linear", W8A8: "int8_linear"}


def own_name(name: str) -> str:
    """Of a module or tensor, in any release of transformers, as `TowerWeights.model` has it."""
    return _WRAPPERS.sub("", name)


class TowerWeights:
    """`model` has all its tensors but those of `projections`, which are for a backend."""

    def __init__(self, folder: Path, dtype: WeightType) -> None:
        self._reader = open_weights(folder, dtype)
        self.dtype = self._reader.dtype
        modules = {
            x.rpartition(".")[0] for x in self._reader.source.entries if is_of_tower(x + ".")
        }
        self._stored_names = {own_name(module): module for module in modules}
        self.model = _empty_model(read_json(folder / "config.json"))
        self.projections = dict(self._read())
        schemes = {type(each.weight) for each in self.projections.values()}
        self.operations = {name for kind, name in _SCHEME_OPERATIONS.items() if kind in schemes}

    def _read(self) -> Iterator[tuple[str, Projection]]:
        for name, module in self.model.named_modules():
            stored = self._stored_names.get(name, name)
            if isinstance(module, PRODUCTS):
                yield name, self._projection(stored, module)
                module.weight.data = module.weight.new_empty(0)  # models ask it for its type
                continue
            for key, parameter in module.named_parameters(recurse=False):
                parameter.data = self._reader.tensor(f"{stored}.{key}", tuple(parameter.shape))

    def _projection(self, stored: str, module: Any) -> Projection:
        """It has no name, since the tower applies adapters itself."""
        reader, whole = self._reader, tuple(module.weight.shape)
        shape = whole[0], math.prod(whole[1:])
        if isinstance(module, nn.Linear):
            weight = reader.weight(stored, shape)
            bias = reader.bias(stored, shape, slice(None), module.bias is not None)
            return Projection(weight, bias)
        values = reader.source.read(f"{stored}.weight", whole).flatten(1)
        bias = None if module.bias is None else reader.vector(f"{stored}.bias", shape[0])
        return Projection(Floats(values, self.dtype), bias)


def _empty_model(fields: dict[str, Any]) -> Any:
    """Its parameters are never touched, and so take no memory. Its buffers are computed."""
    config = transformers.AutoConfig.for_model(**fields)
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    config.vision_config.vision_use_head = False  # SigLIP's, whose result no connector reads
    with no_init_weights():
        model = transformers.AutoModel.from_config(  # type: ignore[no-untyped-call]
            config, dtype="float32", attn_implementation="eager"
        )
    for name in [name for name, _ in model.named_children() if not is_of_tower(f"{name}.")]:
        delattr(model, name)
    return model.eval().requires_grad_(False)
