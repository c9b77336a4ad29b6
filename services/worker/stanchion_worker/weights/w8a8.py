"""Which quantised layout a checkpoint has. Any but W8A8 is refused by name."""

from pathlib import Path
from typing import Any, Literal, NoReturn

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.model_files import read_text

Layout = Literal["compressed-tensors", "msmodelslim"]

_DESCRIPTIONS = "quant_model_description*.json"  # often named after the scheme
_LABELS = ("FLOAT", "W8A8", "W8A8_DYNAMIC")
_CACHE_SCHEMES = ("kv_cache_type", "kv_quant_type", "fa_quant_type")


class _Numbers(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None


class _Group(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None


class _CompressedTensors(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class _Config(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # its name in early compressed-tensors


def read_layout(folder: Path) -> Layout | None:
    # msmodelslim may leave the source model's `quantization_config` behind, so its file decides.
    description = min(folder.glob(_DESCRIPTIONS), default=None)
    path = description or folder / "config.json"
    try:
        if description:
            _check_description(msgspec.json.decode(read_text(path), type=dict[str, Any]))
            return "msmodelslim"
        config = msgspec.json.decode(read_text(path), type=_Config)
        settings = config.quantization_config or config.compression_config
        if not settings:
            return None
        if (method := settings.get("quant_method", "an unnamed method")) != "compressed-tensors":
            _refuse(method)
        _check_compressed_tensors(msgspec.convert(settings, _CompressedTensors))
    except msgspec.DecodeError as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
    return "compressed-tensors"


def _check_description(labels: dict[str, Any]) -> None:
    for name, label in labels.items():
        is_tensor = "." in name
        if (is_tensor and label not in _LABELS) or (name in _CACHE_SCHEMES and label):
            _refuse(f"msmodelslim's {label} ({name})")


def _check_compressed_tensors(settings: _CompressedTensors) -> None:
    for group in settings.config_groups.values():
        weights, inputs = group.weights, group.input_activations
        scheme = f"compressed-tensors' W{_name(weights)}A{_name(inputs)}"
        if weights is None or (_name(weights), _name(inputs)) != ("8", "8"):
            _refuse(scheme)
        if not weights.symmetric:
            _refuse(f"{scheme} with asymmetric weights")
        if weights.strategy not in ("channel", "tensor"):
            _refuse(f"{scheme} with weights scaled by {weights.strategy}")
        if group.output_activations:
            _refuse(f"{scheme} with output_activations")
    if settings.format != "int-quantized":
        _refuse(f"compressed-tensors' format {settings.format}")
    if settings.kv_cache_scheme:
        _refuse("compressed-tensors' kv_cache_scheme")
    if settings.transform_config:
        _refuse("compressed-tensors' transform_config")
    if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors' sparsity format {sparsity}")


def _name(numbers: _Numbers | None) -> str:
    if numbers is None:
        return "16"
    return f"{numbers.num_bits}" if numbers.type == "int" else f"{numbers.num_bits}({numbers.type})"


def _refuse(scheme: str) -> NoReturn:
    raise StartupError(
        f"checkpoints quantised with {scheme} are not supported; use an int8 W8A8 checkpoint, or "
        "the 16-bit one, with --quantization int8 if memory is short"
    )
