"""Random LoRA adapters in PEFT's format, written without importing it."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

# The linear layers of the text part's blocks that every backend can adapt.
BLOCKS = r"(?!.*(\.experts\.|kv_b_proj|visual|vision|connector|projector|mtp)).*(_proj|\.c_\w+)"


def write_adapter(
    model: Path,
    folder: Path,
    *,
    seed: int = 0,
    rank: int = 8,
    modules: str = BLOCKS,
    strength: float = 0.2,
    **config: Any,
) -> Path:
    """For the matrices in a model's folder whose modules match `modules`.

    An update adds about `strength` times its input's size. `config` goes into the configuration.
    """
    generator, tensors = torch.Generator().manual_seed(seed), {}
    shapes = {name: x for name, x in _matrices(model).items() if re.fullmatch(modules, name)}
    for module, (num_outputs, num_inputs) in shapes.items():
        names, gain = ("lora_A.weight", "lora_B.weight"), num_inputs**-0.5
        if "embed_tokens" in module:
            names, gain = ("lora_embedding_A", "lora_embedding_B"), 1
            num_outputs, num_inputs = num_inputs, num_outputs
        down = torch.randn(rank, num_inputs, generator=generator) * gain
        up = torch.randn(num_outputs, rank, generator=generator) * strength / 2 / rank**0.5
        for name, values in zip(names, (down, up), strict=True):
            tensors[f"base_model.model.{module}.{name}"] = values
    assert tensors, f"no module of {model} matches {modules}"
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    fields |= {"target_modules": list(shapes)} | config
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2))
    return folder


def _matrices(model: Path) -> dict[str, tuple[int, int]]:
    """By module, as [outputs, inputs]."""
    is_gpt2 = json.loads((model / "config.json").read_text()).get("model_type") == "gpt2"
    shapes = {}
    for path in sorted(model.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                shape, module = file.get_slice(name).get_shape(), name.removesuffix(".weight")
                if module != name and len(shape) == 2:
                    if is_gpt2:
                        module = "transformer." + module.removeprefix("transformer.")
                        shape = shape[::-1]
                    shapes[module] = shape[0], shape[1]
    return shapes
