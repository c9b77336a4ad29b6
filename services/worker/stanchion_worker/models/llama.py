"""The Llama decoder. Qwen2 is the same with biases on its queries, keys and values."""

from typing import Generic

from stanchion_worker.models.checkpoint import Checkpoint
from stanchion_worker.models.config import ModelConfig
from stanchion_worker.models.operations import Linear, Operations, Projection, Rows
from stanchion_worker.models.split import Split
from stanchion_worker.shard import Shard, scaled


class Llama(Generic[Rows]):
    def __init__(
        self, config: ModelConfig, weights: Checkpoint, ops: Operations[Rows], shard: Shard
    ) -> None:
        split = Split(shard, ops)
        self.embed, self.head = split.vocabulary(
            weights, config.vocab_size, config.hidden_size, is_tied=config.tie_word_embeddings
        )
        self.layers = [
            _Layer(config, weights, ops, split, index) for index in range(config.num_hidden_layers)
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
        self,
        config: ModelConfig,
        weights: Checkpoint,
        ops: Operations[Rows],
        split: Split[Rows],
        index: int,
    ) -> None:
        prefix, shard = f"model.layers.{index}", split.shard
        hidden, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_size
        keys = config.num_kv_heads * config.head_size
        own_inner = shard.part(inner)
        own_queries, own_keys = (
            scaled(heads, config.head_size)
            for heads in shard.heads(config.num_attention_heads, config.num_kv_heads)
        )

        def from_hidden(name: str, outputs: int, own: range, has_bias: bool) -> Projection:
            return Projection(
                weights.matrix(f"{prefix}.{name}.weight", outputs, hidden, rows=own),
                weights.vector(f"{prefix}.{name}.bias", outputs, own) if has_bias else None,
            )

        def to_hidden(name: str, inputs: int, own: range, has_bias: bool) -> Linear[Rows]:
            adds_bias = has_bias and shard.rank == 0
            weight = weights.matrix(f"{prefix}.{name}.weight", hidden, inputs, columns=own)
            bias = weights.vector(f"{prefix}.{name}.bias", hidden) if adds_bias else None
            return split.summed(ops.linear(Projection(weight, bias)))

        self.attention_norm, self.mlp_norm = (
            ops.rms_norm(weights.vector(f"{prefix}.{name}.weight", hidden), config.rms_norm_eps)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        self.qkv = ops.linear(
            from_hidden("self_attn.q_proj", queries, own_queries, config.has_qkv_bias),
            from_hidden("self_attn.k_proj", keys, own_keys, config.has_qkv_bias),
            from_hidden("self_attn.v_proj", keys, own_keys, config.has_qkv_bias),
        )
        self.attend = ops.attention(index)
        self.output = to_hidden("self_attn.o_proj", queries, own_queries, config.attention_bias)
        self.gate_up = ops.swiglu(
            from_hidden("mlp.gate_proj", inner, own_inner, config.mlp_bias),
            from_hidden("mlp.up_proj", inner, own_inner, config.mlp_bias),
        )
        self.down = to_hidden("mlp.down_proj", inner, own_inner, config.mlp_bias)
