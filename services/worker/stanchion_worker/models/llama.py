"""The Llama decoder. Qwen2 is the same with biases on its queries, keys and values."""

from typing import Generic

from stanchion_worker.models.checkpoint import Checkpoint
from stanchion_worker.models.config import ModelConfig
from stanchion_worker.models.operations import Operations, Projection, Rows


class Llama(Generic[Rows]):
    def __init__(self, config: ModelConfig, weights: Checkpoint, ops: Operations[Rows]) -> None:
        shape = config.vocab_size, config.hidden_size
        if config.tie_word_embeddings:
            self.embed, self.head = ops.tied_embedding(
                weights.matrix("model.embed_tokens.weight", *shape)
            )
        else:
            self.embed = ops.embedding(weights.matrix("model.embed_tokens.weight", *shape))
            self.head = ops.linear(Projection(weights.matrix("lm_head.weight", *shape)))
        self.layers = [
            _Layer(config, weights, ops, index) for index in range(config.num_hidden_layers)
        ]
        self.norm = ops.rms_norm(
            weights.vector("model.norm.weight", config.hidden_size), config.rms_norm_eps
        )
        self.logit_rows = ops.logit_rows

    def __call__(self) -> Rows:
        """The logits of the current step."""
        hidden = self.embed()
        for layer in self.layers:
            attended = layer.attend(layer.qkv(layer.attention_norm(hidden)))
            if layer is self.layers[-1]:
                # The cache is written, and that is all that the other rows were for.
                hidden, attended = self.logit_rows(hidden), self.logit_rows(attended)
            hidden = layer.output(attended, residual=hidden)
            hidden = layer.down(layer.gate_up(layer.mlp_norm(hidden)), residual=hidden)
        return self.head(self.norm(hidden))


class _Layer(Generic[Rows]):
    def __init__(
        self, config: ModelConfig, weights: Checkpoint, ops: Operations[Rows], index: int
    ) -> None:
        prefix = f"model.layers.{index}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_size
        keys = config.num_kv_heads * config.head_size

        def projection(name: str, outputs: int, inputs: int, has_bias: bool) -> Projection:
            return Projection(
                weights.matrix(f"{prefix}.{name}.weight", outputs, inputs),
                weights.vector(f"{prefix}.{name}.bias", outputs) if has_bias else None,
            )

        self.attention_norm, self.mlp_norm = (
            ops.rms_norm(weights.vector(f"{prefix}.{name}.weight", hidden), config.rms_norm_eps)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        self.qkv = ops.linear(
            projection("self_attn.q_proj", queries, hidden, config.has_qkv_bias),
            projection("self_attn.k_proj", keys, hidden, config.has_qkv_bias),
            projection("self_attn.v_proj", keys, hidden, config.has_qkv_bias),
        )
        self.attend = ops.attention(index)
        self.output = ops.linear(
            projection("self_attn.o_proj", hidden, queries, config.attention_bias)
        )
        self.gate_up = ops.swiglu(
            projection("mlp.gate_proj", inner, hidden, config.mlp_bias),
            projection("mlp.up_proj", inner, hidden, config.mlp_bias),
        )
        self.down = ops.linear(projection("mlp.down_proj", hidden, inner, config.mlp_bias))
