"""The decoder of every built-in architecture. They differ only in the two halves of a layer."""

from typing import Generic

from stanchion_worker.models.attention import grouped_attention, latent_attention
from stanchion_worker.models.config import ModelConfig
from stanchion_worker.models.feed_forward import dense, mixture_of_experts
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.split import Split
from stanchion_worker.operations import Operations, Rows
from stanchion_worker.shard import Shard
from stanchion_worker.weights.reader import Checkpoint


class Decoder(Generic[Rows]):
    def __init__(
        self, config: ModelConfig, weights: Checkpoint, ops: Operations[Rows], shard: Shard
    ) -> None:
        split = Split(shard, ops)
        self.embed, self.head = split.vocabulary(
            weights, config.vocab_size, config.hidden_size, is_tied=config.tie_word_embeddings
        )
        model = Scope("model", config, weights, ops, split)
        self.layers = [
            _Layer(model.child(f"layers.{index}"), index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = model.rms_norm("norm", config.hidden_size, config.rms_norm_eps)
        self.logit_rows = ops.logit_rows

    def __call__(self) -> Rows:
        """The logits of the current step."""
        hidden = self.embed()
        for layer in self.layers:
            attended = layer.attend(layer.attention_norm(hidden))
            if layer is self.layers[-1]:
                # The cache is written, and that is all that the other rows were for.
                hidden, attended = self.logit_rows(hidden), self.logit_rows(attended)
            hidden = layer.output(attended, residual=hidden)
            hidden = layer.feed_forward(layer.mlp_norm(hidden), residual=hidden)
        return self.head(self.norm(hidden))


class _Layer(Generic[Rows]):
    def __init__(self, layer: Scope[Rows], index: int) -> None:
        config, mlp = layer.config, layer.child("mlp")
        self.attention_norm, self.mlp_norm = (
            layer.rms_norm(name, config.hidden_size, config.rms_norm_eps)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        attention = latent_attention if config.has_latent_cache else grouped_attention
        self.attend, output = attention(layer.child("self_attn"), index)
        self.output = layer.split.summed(output)
        self.feed_forward = layer.split.summed(
            mixture_of_experts(mlp)
            if config.has_experts(index)
            else dense(mlp, config.intermediate_size)
        )
