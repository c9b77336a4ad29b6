"""Chooses between the built-in decoder and transformers' own code for a model."""

from dataclasses import replace
from functools import partial

from stanchion_worker.models.config import context_length, read_config
from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.spec import Blueprint
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.reader import Checkpoint


def read_blueprint(options: RunnerOptions) -> Blueprint:
    config = read_config(options.folder)
    checkpoint = Checkpoint(options.folder, options.dtype)
    if config is None:
        # Not at the top: transformers' modelling code takes seconds to import.
        from stanchion_worker.models.fallback.loading import read_foreign_blueprint

        return read_foreign_blueprint(options, checkpoint)
    attention = config.attention_spec(options.shard)
    uneven_window = max(filter(None, config.windows)) if len(config.windows) > 1 else None
    length = context_length(config.num_positions, options.max_model_len, uneven_window)
    if attention.window and attention.window >= length:
        attention = replace(attention, window=None)  # which more kernels can serve
    uses = {"experts": config.num_routed_experts, "int8_linear": checkpoint.layout}
    num_int8_weights = min(checkpoint.num_int8_weights, config.num_layer_weights)
    num_heads = config.num_hidden_layers * config.num_attention_heads
    return Blueprint(
        attention=attention,
        weight_dtype=checkpoint.dtype,
        vocab_size=config.vocab_size,
        context_length=length,
        num_float_weights=config.num_layer_weights + config.num_table_weights - num_int8_weights,
        num_int8_weights=num_int8_weights,
        multiplications_per_token=config.num_active_weights,
        multiplications_per_key=2 * num_heads * attention.head_size,
        is_static=not config.num_routed_experts,
        unused_operations=frozenset(name for name, is_used in uses.items() if not is_used),
        build=partial(Decoder, config, checkpoint, shard=options.shard),
    )
