"""W8A8 checkpoints of the tiny models. Each writer also saves a float twin of the same weights."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_QUANTISED = re.compile(r"_proj(_with_mqa)?\.weight$")


def write_compressed_tensors(source: Path, folder: Path, twin: Path) -> Path:
    """Quantised and saved by the compressed-tensors library. It leaves fused experts alone."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source)
    config = QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            extremes = module.weight.detach().aminmax(dim=1, keepdim=True)
            module.weight_scale.data.copy_(calculate_qparams(*extremes, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))

    tensors = {name: x.float() for name, x in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        tensors[name.removesuffix("_scale")] *= tensors.pop(name)
    _write_twin(source, twin, tensors)
    return folder


def write_msmodelslim(
    source: Path, folder: Path, twin: Path | None = None, *, packs_scales: bool = False
) -> Path:
    """As DeepSeek is published: static attention, dynamic feed-forward layers, float `kv_b_proj`.

    `packs_scales` stores `deq_scale` in int64, as is done for float16 models.
    """
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    floats = {name: x.clone() for name, x in load_file(source / "model.safetensors").items()}
    tensors, labels = dict(floats), dict.fromkeys(floats, "FLOAT")
    for name in [name for name in floats if _QUANTISED.search(name) and "kv_b" not in name]:
        module = name.removesuffix(".weight")
        scale = floats[name].float().abs().amax(1, keepdim=True) / 127
        weight = (floats[name] / scale).round().to(torch.int8)
        floats[name] = weight * scale
        if "self_attn" in name:
            bias = tensors.pop(f"{module}.bias", torch.zeros(len(weight)))
            label, extras = "W8A8", _static(weight, scale[:, 0], bias, packs_scales)
        else:
            label, extras = "W8A8_DYNAMIC", {"weight_scale": scale, "weight_offset": scale * 0}
        for key, tensor in (extras | {"weight": weight}).items():
            tensors[f"{module}.{key}"], labels[f"{module}.{key}"] = tensor, label
    save_file(tensors, folder / "quant_model_weight_w8a8_dynamic.safetensors")
    description = {"model_quant_type": "W8A8_DYNAMIC", "kv_cache_type": None} | labels
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    if twin:
        _write_twin(source, twin, floats)
    return folder


def _static(
    weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, packs_scales: bool
) -> dict[str, torch.Tensor]:
    input_scale, offset = torch.tensor([0.04]).bfloat16(), torch.tensor([-9.0]).bfloat16()
    both = scale * input_scale.float()
    return {
        "input_scale": input_scale,
        "input_offset": offset,
        "deq_scale": both.view(torch.int32).long() if packs_scales else both,
        "quant_bias": (bias / both - weight.float().sum(1) * offset).round().int(),
    }


def _write_twin(source: Path, twin: Path, tensors: dict[str, torch.Tensor]) -> None:
    shutil.copytree(source, twin, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: x.float() for name, x in tensors.items()}, twin / "model.safetensors")
