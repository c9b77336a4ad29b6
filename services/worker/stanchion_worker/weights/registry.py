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


def open_weights(
    folder: Path, dtype: WeightType = "auto", quantization: str | None = None
) -> WeightReader:
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
        _check_agreement(quantization, "gguf")
        # Not at the top: only these files need the `gguf` package.
        from stanchion_worker.weights.gguf.reader import open_gguf

        return open_gguf(folder, dtype)
    method, reader = _choose_reader(folder)
    _check_agreement(quantization, method)
    if quantization == "int4":
        from stanchion_worker.weights.int4 import Int4Reader

        reader = Int4Reader
    source = open_safetensors(folder)
    return reader(source, source.float_type() if dtype == "auto" else getattr(torch, dtype))


def _check_agreement(quantization: str | None, method: str | None) -> None:
    if quantization in (None, "int8", "int16", method, f"{method}_marlin"):
        return
    if quantization == "int4" and method is None:
        return
    found = f"is quantised with {method}" if method else "is not quantised"
    raise StartupError(
        f"--quantization {quantization} disagrees with the checkpoint, which {found}; "
        "leave the flag out"
    )


def _choose_reader(folder: Path) -> tuple[str | None, type[WeightReader]]:
    # msmodelslim may leave the source model's `quantization_config` behind, so its file decides.
    if description := min(folder.glob("quant_model_description*.json"), default=None):
        return "msmodelslim", w8a8.msmodelslim(read_as(description, dict[str, Any]))
    config = read_as(path := folder / "config.json", _Config, prepare=text_settings)
    if not (settings := config.quantization_config or config.compression_config):
        return None, WeightReader
    if (method := str(settings.get("quant_method", "an unnamed method"))) not in SCHEMES:
        refuse(method)
    try:
        return method, SCHEMES[method](settings)
    except msgspec.ValidationError as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
