"""Reads config.json, and refuses what the models here would compute wrongly."""

from pathlib import Path
from typing import Annotated

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.models.operations import AttentionSpec
from stanchion_worker.models.rope import RopeParameters, rope_frequencies
from stanchion_worker.shard import WHOLE, Shard

ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM")

Size = Annotated[int, msgspec.Meta(gt=0)]


class _Kind(msgspec.Struct):
    """Read first, since another architecture need not have any of `ModelConfig`'s fields."""

    architectures: list[str] | None = None
    quantization_config: dict[str, object] | None = None


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The names and defaults are those of transformers."""

    architectures: list[str]
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    partial_rotary_factor: float | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = None

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias or self.architectures[0] == "Qwen2ForCausalLM"

    @property
    def rope(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or RopeParameters()

    @property
    def num_layer_weights(self) -> int:
        """In the matrices of all layers: one token costs this many multiplications."""
        heads = 2 * (self.num_attention_heads + self.num_kv_heads) * self.head_size
        return self.num_hidden_layers * self.hidden_size * (heads + 3 * self.intermediate_size)

    @property
    def num_weights(self) -> int:
        num_tables = 1 if self.tie_word_embeddings else 2
        return self.num_layer_weights + num_tables * self.vocab_size * self.hidden_size

    def attention_spec(self, shard: Shard = WHOLE) -> AttentionSpec:
        heads, kv_heads = shard.heads(self.num_attention_heads, self.num_kv_heads)
        theta = self.rope.rope_theta or self.rope_theta
        return AttentionSpec(
            num_layers=self.num_hidden_layers,
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            head_size=self.head_size,
            rope_frequencies=rope_frequencies(self.rope, theta, self.head_size),
        )


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        text = path.read_bytes()
        _check_kind(msgspec.json.decode(text, type=_Kind), folder)
        config = msgspec.json.decode(text, type=ModelConfig)
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(
            f"cannot read {path} ({error}); give a model in Hugging Face's layout"
        ) from error
    _check_layers(config)
    return config


def _check_kind(kind: _Kind, folder: Path) -> None:
    architecture = kind.architectures[0] if kind.architectures else None
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"architecture {architecture} is not supported; use a model of "
            + " or ".join(ARCHITECTURES)
        )
    if kind.quantization_config:
        method = kind.quantization_config.get("quant_method", "an unnamed method")
    elif (folder / "quant_model_description.json").exists():
        method = "msmodelslim"
    else:
        return
    raise StartupError(
        f"checkpoints quantised with {method} are not supported; use the 16-bit checkpoint, "
        "with --quantization int8 if memory is short"
    )


def _check_layers(config: ModelConfig) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(
            f"activation {config.hidden_act!r} is not supported; use a model with silu"
        )
    if config.partial_rotary_factor not in (None, 1) or config.rope.partial_rotary_factor != 1:
        raise StartupError(
            "partial_rotary_factor is not supported; use a model that rotates whole heads"
        )
    if config.num_attention_heads % config.num_kv_heads or config.head_size % 2:
        raise StartupError(
            f"config.json gives {config.num_attention_heads} heads of size {config.head_size} "
            f"over {config.num_kv_heads} KV heads; the size must be even and the groups equal"
        )


def context_length(config: ModelConfig, max_model_len: int | None) -> int:
    limit = config.max_position_embeddings
    if max_model_len is not None and not 0 < max_model_len <= limit:
        raise StartupError(
            f"--max-model-len is {max_model_len} but the model has {limit} positions; "
            f"give a value from 1 to {limit}"
        )
    length = max_model_len or limit
    window = config.sliding_window if config.use_sliding_window else None
    if window is not None and window < length:
        raise StartupError(
            f"sliding-window attention is not supported; give --max-model-len {window}, "
            "within which it equals full attention"
        )
    return length
