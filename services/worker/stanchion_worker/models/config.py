"""Reads config.json, and refuses what the models here would compute wrongly."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.model_files import read_text
from stanchion_worker.models.rope import RopeParameters, rope_frequencies
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.shard import WHOLE, Shard

# Each with those of transformers' defaults that differ from `ModelConfig`'s.
ARCHITECTURES: dict[str, dict[str, object]] = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": 4096, "num_key_value_heads": 8},
    "Qwen2ForCausalLM": {"sliding_window": 4096},
    "Qwen3ForCausalLM": {"sliding_window": 4096, "head_dim": 128},
    "Qwen3MoeForCausalLM": {"sliding_window": 4096, "num_key_value_heads": 4, "num_experts": 128},
    "DeepseekV3ForCausalLM": {
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "scoring_func": "sigmoid",
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
}

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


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
    sliding_window: Count | None = None
    max_window_layers: Count = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    # Latent attention
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    # Experts. Their number goes by three names.
    num_experts: Count = 0
    n_routed_experts: Count = 0
    num_local_experts: Count = 0
    n_shared_experts: Count | None = None
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Size = 1
    moe_layer_freq: Literal[1] = 1
    mlp_only_layers: list[int] | None = None
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0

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
    def has_head_norms(self) -> bool:
        return self.architectures[0].startswith("Qwen3")

    @property
    def has_latent_cache(self) -> bool:
        return self.architectures[0] == "DeepseekV3ForCausalLM"

    @property
    def num_routed_experts(self) -> int:
        return self.num_local_experts or self.n_routed_experts or self.num_experts

    def has_experts(self, layer: int) -> bool:
        return (
            self.num_routed_experts > 0
            and layer >= self.first_k_dense_replace
            and (layer + 1) % self.decoder_sparse_step == 0
            and layer not in (self.mlp_only_layers or ())
        )

    @property
    def windows(self) -> set[int | None]:
        """Those of all layers, where None stands for full attention."""
        architecture, window = self.architectures[0], self.sliding_window or None
        is_mistral = architecture == "MistralForCausalLM"
        if not (is_mistral or (architecture.startswith("Qwen") and self.use_sliding_window)):
            return {None}
        if architecture == "Qwen3MoeForCausalLM" or (is_mistral and not self.layer_types):
            return {window}
        if self.layer_types:
            return {window if kind == "sliding_attention" else None for kind in self.layer_types}
        layers = range(self.num_hidden_layers)
        return {window if layer >= self.max_window_layers else None for layer in layers}

    @property
    def rope(self) -> RopeParameters:
        """A `rope_scaling` that was added to a newer file leaves that file's theta as it is."""
        saved = self.rope_parameters or RopeParameters()
        rope = self.rope_scaling or saved
        return msgspec.structs.replace(
            rope,
            rope_theta=rope.rope_theta or saved.rope_theta,
            original_max_position_embeddings=rope.original_max_position_embeddings
            or self.max_position_embeddings,
        )

    @property
    def num_positions(self) -> int:
        """Models that are stretched with YaRN after training still state their first length."""
        stretched = self.rope.original_max_position_embeddings * self.rope.factor
        return max(self.max_position_embeddings, int(stretched) if self.rope.kind == "yarn" else 0)

    @property
    def num_layer_weights(self) -> int:
        """In the matrices of all layers."""
        return self._count_layer_weights(self.num_routed_experts)

    @property
    def num_active_weights(self) -> int:
        """One token costs this many multiplications in the layers."""
        return self._count_layer_weights(self.num_experts_per_tok)

    @property
    def num_table_weights(self) -> int:
        return (1 if self.tie_word_embeddings else 2) * self.vocab_size * self.hidden_size

    def attention_spec(self, shard: Shard = WHOLE) -> AttentionSpec:
        rope, theta = self.rope, self.rope.rope_theta or self.rope_theta
        num_kv_heads = 1 if self.has_latent_cache else self.num_kv_heads
        rotated_size = self.qk_rope_head_dim if self.has_latent_cache else self.head_size
        heads, kv_heads = shard.heads(self.num_attention_heads, num_kv_heads)
        spec = AttentionSpec(
            num_layers=self.num_hidden_layers,
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            head_size=rotated_size,
            rope_frequencies=rope_frequencies(rope, theta, rotated_size),
            window=self.windows.pop() if len(self.windows) == 1 else None,
        )
        if not self.has_latent_cache:
            return spec if rope.gain == 1 else replace(spec, custom_scale=spec.scale * rope.gain)
        return replace(
            spec,
            head_size=self.kv_lora_rank + rotated_size,
            latent_size=self.kv_lora_rank,
            custom_scale=rope.latent_gain * (self.qk_nope_head_dim + rotated_size) ** -0.5,
            rope_gain=rope.gain,
        )

    def _count_layer_weights(self, num_experts: int) -> int:
        """Counting this many of a layer's routed experts."""
        num_sparse = sum(map(self.has_experts, range(self.num_hidden_layers)))
        experts = (num_experts + (self.n_shared_experts or 0)) * self.moe_intermediate_size
        sparse = num_sparse * (3 * experts + self.num_routed_experts)
        dense = (self.num_hidden_layers - num_sparse) * 3 * self.intermediate_size
        attention = self.num_hidden_layers * self._count_attention_weights()
        return attention + self.hidden_size * (sparse + dense)

    def _count_attention_weights(self) -> int:
        hidden, heads = self.hidden_size, self.num_attention_heads
        if not self.has_latent_cache:
            return hidden * 2 * (heads + self.num_kv_heads) * self.head_size
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        return (
            (self.q_lora_rank * (hidden + queries) if self.q_lora_rank else hidden * queries)
            + hidden * (self.kv_lora_rank + self.qk_rope_head_dim + heads * self.v_head_dim)
            + self.kv_lora_rank * heads * (self.qk_nope_head_dim + self.v_head_dim)
        )


def read_config(folder: Path) -> ModelConfig | None:
    """None if the architecture is not one of `ARCHITECTURES`."""
    path = folder / "config.json"
    try:
        fields = msgspec.json.decode(read_text(path), type=dict[str, Any])
        names = msgspec.convert(fields.get("architectures") or [], list[str])
        if not names or names[0] not in ARCHITECTURES:
            return None
        config = msgspec.convert(ARCHITECTURES[names[0]] | fields, ModelConfig)
    except msgspec.DecodeError as error:
        raise StartupError(
            f"cannot read {path} ({error}); give a model in Hugging Face's layout"
        ) from error
    _check_layers(config)
    if config.num_routed_experts:
        _check_routing(config)
    return config


def _check_layers(config: ModelConfig) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(
            f"activation {config.hidden_act!r} is not supported; use a model with silu"
        )
    if config.partial_rotary_factor not in (None, 1) or config.rope.partial_rotary_factor != 1:
        raise StartupError(
            "partial_rotary_factor is not supported; use a model that rotates whole heads"
        )
    size = config.qk_rope_head_dim if config.has_latent_cache else config.head_size
    if config.num_attention_heads % config.num_kv_heads or size % 2:
        raise StartupError(
            f"config.json gives {config.num_attention_heads} heads of size {size} "
            f"over {config.num_kv_heads} KV heads; the size must be even and the groups equal"
        )


def _check_routing(config: ModelConfig) -> None:
    group_size, rest = divmod(config.num_routed_experts, config.n_group)
    if (
        rest
        or config.topk_group > config.n_group
        or (config.topk_group < config.n_group and group_size < 2)
        or config.num_experts_per_tok > config.topk_group * group_size
    ):
        raise StartupError(
            f"config.json chooses {config.num_experts_per_tok} of {config.num_routed_experts} "
            f"experts from {config.topk_group} of {config.n_group} groups; the groups must be "
            "equal, hold at least two experts each, and offer enough to choose from"
        )


def context_length(limit: int, max_model_len: int | None, window: int | None = None) -> int:
    """`window` is one that some layers have and that no backend would apply."""
    if max_model_len is not None and not 0 < max_model_len <= limit:
        raise StartupError(
            f"--max-model-len is {max_model_len} but the model has {limit} positions; "
            f"give a value from 1 to {limit}"
        )
    length = max_model_len or limit
    if window is not None and window < length:
        raise StartupError(
            f"this model's sliding-window attention is not supported; give --max-model-len "
            f"{window}, within which it equals full attention"
        )
    return length
