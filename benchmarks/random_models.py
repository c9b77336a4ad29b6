"""Models of published shapes, whose random weights are made on the device and need no file."""

import json
import math
import random
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from stanchion_worker.weights import registry
from stanchion_worker.weights.codes import Factor
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.source import is_router
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats
from tests.worker.weights.random_codes import FORMATS, as_quantised, random_codes

_DISTINCT_ROWS = 64  # of a quantised matrix, since making codes is slow

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_QWEN_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}
_DEEPSEEK = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "vocab_size": 102_400,
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "num_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
}
_QWEN_HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
}


@dataclass
class RandomModel:
    config: dict
    format: str | None = None  # of `FORMATS`, or "W8A8"
    quantises: str = ".layers."  # the matrices with this in their names
    _bytes: dict = field(default_factory=dict)  # by module

    @property
    def token_bytes(self):
        """The weights that one token is multiplied by. Known once the model has been loaded."""
        share = self.config.get("num_experts_per_tok", 1) / self.config.get("num_experts", 1)
        sizes = ((name, size) for name, size in self._bytes.items() if "embed_tokens" not in name)
        return sum(size * (share if ".experts." in name else 1) for name, size in sizes)

    def write(self, folder: Path, device):
        """The folder can be loaded until the next one is written."""
        model, pick = self, random.Random(0)
        largest = self.config["vocab_size"] * self.config["hidden_size"]
        noise = torch.randn(2 * largest, dtype=torch.bfloat16, device=device) * 0.02

        class Reader(WeightReader):
            def weight(self, module, shape):
                size = math.prod(shape)
                if model.format and model.quantises in module and not is_router(f"{module}.weight"):
                    # The npu backend arranges codes on the host.
                    where = device if device.type == "cuda" else torch.device("cpu")
                    weight = _quantised(model.format, shape, where)
                    model._bytes[module] = size * getattr(weight, "bits", 8) / 8
                    return weight
                model._bytes[module] = 2 * size
                return Floats(noise[pick.randrange(largest) :][:size].view(shape))

            def tensor(self, name, shape):
                return torch.ones(shape) if "norm" in name else torch.randn(shape) / 64

        registry.SCHEMES["random"] = lambda settings: Reader
        own = {"max_position_embeddings": 16_384, "quantization_config": {"quant_method": "random"}}
        (folder / "config.json").write_text(json.dumps(self.config | own))
        save_file({"model.norm.weight": torch.ones(1).bfloat16()}, folder / "model.safetensors")
        return folder


@lru_cache(8)
def _quantised(name, shape, device):
    if name == "W8A8":
        values = torch.randint(-127, 128, shape, dtype=torch.int8)
        return W8A8(values, torch.full(shape[:1], 0.02 / 73))

    def tiled(values):
        return values.to(device).repeat(-(-shape[0] // _DISTINCT_ROWS), 1)[: shape[0]]

    codes = random_codes(name, _DISTINCT_ROWS, shape[1], size=0.02)
    codes = codes.with_factors(lambda factor: Factor(tiled(factor.values), factor.span))
    codes = replace(codes, values=tiled(codes.values))
    return as_quantised(codes, FORMATS[name].bits(shape[1]))


MODELS = {
    "llama-8b": RandomModel(_LLAMA),
    "llama-8b-fp8": RandomModel(_LLAMA, "FP8-row"),
    "llama-8b-awq": RandomModel(_LLAMA, "int4-zeros-128"),
    "llama-8b-q4_k": RandomModel(_LLAMA, "Q4_K", quantises=""),
    "llama-8b-w8a8": RandomModel(_LLAMA, "W8A8"),
    "qwen3-30b-a3b": RandomModel(_QWEN_EXPERTS),
    "gpt-oss-20b": RandomModel(_GPT_OSS, "MXFP4", quantises=".experts."),
    "deepseek-v2-lite": RandomModel(_DEEPSEEK),
    "deepseek-v2-lite-w8a8": RandomModel(_DEEPSEEK, "W8A8", quantises=".mlp."),
    "qwen3.5-9b": RandomModel(_QWEN_HYBRID),
}
ON_DEVICE = {  # by default
    "cuda": [name for name in MODELS if not name.endswith("w8a8")],
    "npu": [
        "llama-8b",
        "llama-8b-awq",
        "llama-8b-w8a8",
        "deepseek-v2-lite",
        "deepseek-v2-lite-w8a8",
    ],
}
