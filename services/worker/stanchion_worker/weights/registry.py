"""Chooses a checkpoint's source, and the reader for its scheme. Any other scheme is refused."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.text_part import text_settings
from stanchion_worker.runner import WeightType
from stanchion_worker.weights import w8a8
from stanchion_worker.weights.json_files import read_as
from stanchion_worker.weights.reader import WeightReader, refuse
from stanchion_worker.weights.safetensors_source import open_safetensors

# By `quant_method`. Each is given the checkpoint's settings, and may refuse them.
SCHEMES: dict[str, Callable[[dict[str, Any]], type[WeightReader]]] = {
    "compressed-tensors": w8a8.compressed_tensors,
}


class _Config(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # its name in early compressed-tensors


def open_weights(folder: Path, dtype: WeightType = "auto") -> WeightReader:
    reader, source = _choose_reader(folder), open_safetensors(folder)
    return reader(source, source.float_type() if dtype == "auto" else getattr(torch, dtype))


def _choose_reader(folder: Path) -> type[WeightReader]:
    # msmodelslim may leave the source model's `quantization_config` behind, so its file decides.
    if description := min(folder.glob("quant_model_description*.json"), default=None):
        return w8a8.msmodelslim(read_as(description, dict[str, Any]))
    config = read_as(path := folder / "config.json", _Config, prepare=text_settings)
    if not (settings := config.quantization_config or config.compression_config):
        return WeightReader
    if (method := str(settings.get("quant_method", "an unnamed method"))) not in SCHEMES:
        refuse(method)
    try:
        return SCHEMES[method](settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
