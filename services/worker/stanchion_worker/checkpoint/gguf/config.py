"""The config.json of a GGUF model, for the built-in family that computes it."""

from collections.abc import Callable

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf import dense_configs, expert_configs, hybrid_configs
from stanchion_worker.checkpoint.gguf.dense_configs import Config
from stanchion_worker.checkpoint.gguf.header import Header
from stanchion_worker.checkpoint.gguf.hyperparameters import Hyperparameters

# For text, the three axes of a Qwen-VL's rope are one.
ARCHITECTURES: dict[str, Callable[[Hyperparameters], Config]] = {
    "deepseek2": expert_configs.deepseek2,
    "deepseek32": expert_configs.deepseek32,
    "gemma2": dense_configs.gemma2,
    "gemma3": dense_configs.gemma3,
    "gemma4": dense_configs.gemma4,
    "glm4moe": expert_configs.glm4_moe,
    "gpt-oss": expert_configs.gpt_oss,
    "granite": hybrid_configs.granite,
    "granitehybrid": hybrid_configs.granite,
    "granitemoe": hybrid_configs.granite,
    "lfm2": hybrid_configs.lfm2,
    "lfm2moe": hybrid_configs.lfm2_moe,
    "llama": expert_configs.llama,
    "llama4": expert_configs.llama4,
    "minimax-m2": expert_configs.minimax_m2,
    "mistral3": dense_configs.mistral3,
    "nemotron_h": hybrid_configs.nemotron_h,
    "nemotron_h_moe": hybrid_configs.nemotron_h,
    "phi3": dense_configs.phi3,
    "qwen2": dense_configs.qwen2,
    "qwen2vl": dense_configs.qwen2,
    "qwen3": dense_configs.qwen3,
    "qwen35": hybrid_configs.qwen35,
    "qwen35moe": hybrid_configs.qwen35_moe,
    "qwen3moe": expert_configs.qwen3_moe,
    "qwen3next": hybrid_configs.qwen35_moe,
    "qwen3vl": dense_configs.qwen3,
    "qwen3vlmoe": expert_configs.qwen3_moe,
    "smollm3": expert_configs.smollm3,
}
# Keys that change what is computed unless they are 0, and the architectures that heed them here.
_FEATURES: dict[str, tuple[str, ...]] = {
    "attention.clamp_kqv": (),
    "attention.max_alibi_bias": (),
    "attention.scale": ("granite", "granitehybrid", "granitemoe"),
    "attention.temperature_scale": ("mistral3",),
    "classifier_free_guidance": (),
    "decision.type": (),
    "realtime_delay_tokens": (),
    "rope.scaling.alpha": (),
}
_ROTATED_WEIGHTS = "prism.hadamard.version"


def config_of(header: Header) -> Config:
    name = header.metadata.get("general.architecture")
    model = Hyperparameters(header, str(name))
    if model.get("pooling_type", 0) not in (0, -1) or not model.flag("attention.causal", True):
        raise StartupError(
            f"{header.path} is a model for embeddings or scores, and only models that generate "
            "text are read from GGUF files; serve its safetensors"
        )
    if model.architecture not in ARCHITECTURES:
        raise StartupError(
            f"{header.path} has the architecture {name!r}, which is not read from GGUF files; "
            f"serve the model's safetensors, or a file of one of {', '.join(ARCHITECTURES)}"
        )
    for key, architectures in _FEATURES.items():
        if model.get(key) and name not in architectures:
            model.refuse(f"sets {name}.{key}")
    if _ROTATED_WEIGHTS in header.metadata:
        model.refuse(f"has rotated weights ({_ROTATED_WEIGHTS})")
    return ARCHITECTURES[model.architecture](model) | {"vocab_size": _vocab_size(model)}


def _vocab_size(model: Hyperparameters) -> int:
    table = model.header.tensors.get("token_embd.weight") or model.miss("token_embd.weight")
    num_tokens = len(model.header.metadata.get("tokenizer.ggml.tokens", ()))
    if len(table.shape) != 2 or table.shape[0] < num_tokens:
        raise StartupError(
            f"The tensor token_embd.weight of {table.path} has shape {list(table.shape)} where the "
            f"file has {num_tokens} tokens; download or convert the model again"
        )
    return table.shape[0]
