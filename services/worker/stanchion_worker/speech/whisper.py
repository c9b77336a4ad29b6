"""Whisper's layers, on the operations. Each part has its norm before it, and a residual."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Protocol

from torch import Tensor
from torch.nn import functional

from stanchion_worker.models.feed_forward import activation_named
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import (
    AttentionSpec,
    BidirectionalSpec,
    Linear,
    Projection,
    Rows,
    Unary,
)
from stanchion_worker.speech.whisper_config import WhisperConfig
from stanchion_worker.weights.weight import Floats

EMBEDDING = "model.decoder.embed_tokens"
TAPS = 3  # of both convolutions

_NORM_EPSILON = 1e-5


class Host(Protocol):
    """What the encoder calls between its operations."""

    def frames(self, parity: int) -> Tensor:
        """[rows, taps * mel bins]: each even or odd frame, between its neighbours."""

    def pause(self) -> None: ...

    def store(self, layer: int, keys_and_values: Tensor) -> None:
        """`layer` is a number among those that have a cache."""


def build_decoder(config: WhisperConfig, scope: Scope[Rows]) -> Callable[[], Rows]:
    ops, own, width = scope.ops, scope.child("model.decoder"), config.d_model
    shape = config.vocab_size, width
    table = scope.projection(EMBEDDING, shape)
    if config.tie_word_embeddings:
        embed, head = ops.tied_embedding(table)
    else:
        embed, head = ops.embedding(table.weight), ops.linear(scope.projection("proj_out", shape))
    positions = _positions(own, config.max_target_positions, width)
    num_heads = config.decoder_attention_heads
    causal = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=width // num_heads,
        rope_frequencies=(),
    )
    cross = replace(causal, cross_length=config.max_source_positions)
    stages: list[Unary[Rows]] = []
    for index in range(config.decoder_layers):
        layer = own.child(f"layers.{index}")
        attend = ops.attention(scope.add_layer(causal)[0])
        listen = ops.shared_attention(scope.add_layer(cross)[0])
        stages += [
            _attention(layer, width, "self_attn", "qkv", attend),
            _attention(layer, width, "encoder_attn", "q", listen),
            _feed_forward(layer, config, config.decoder_ffn_dim),
        ]
    stages += [ops.logit_rows, _norm(own, "layer_norm", width), head]
    return lambda: _chain(stages, ops.add(embed(), positions()))


def build_encoder(config: WhisperConfig, host: Host, scope: Scope[Rows]) -> Callable[[], Rows]:
    """It ends in the keys and values of each of the decoder's layers, which the host stores."""
    ops, own, width = scope.ops, scope.child("model.encoder"), config.d_model

    def calling(effect: Callable[[Tensor], None]) -> Unary[Rows]:
        def exchange(x: Tensor) -> Tensor:
            effect(x)
            return x[:1, :1]  # a backend copies the result, and nothing reads it

        return ops.collective(exchange, 1)

    call_pause = calling(lambda _: host.pause())

    def pause(x: Rows) -> Rows:
        call_pause(x)
        return x

    convolved = _convolutions(own, config, host)
    positions = _positions(own, config.max_source_positions, width)
    attend = ops.bidirectional_attention(
        BidirectionalSpec(num_heads=config.encoder_attention_heads, may_round=True)
    )
    stages: list[Unary[Rows]] = [pause]
    for index in range(config.encoder_layers):
        layer = own.child(f"layers.{index}")
        stages += [
            _attention(layer, width, "self_attn", "qkv", lambda x: pause(attend(pause(x)))),
            pause,
            _feed_forward(layer, config, config.encoder_ffn_dim, between=pause),
            pause,
        ]
    stages.append(_norm(own, "layer_norm", width))
    outputs: list[list[Unary[Rows]]] = []
    for index in range(config.decoder_layers):
        project = _heads(scope.child(f"model.decoder.layers.{index}.encoder_attn"), "kv", width)
        outputs.append([project, pause, calling(partial(host.store, 2 * index + 1))])

    def model() -> Rows:
        heard = _chain(stages, ops.add(convolved(), positions()))
        return [_chain(each, heard) for each in outputs][-1]

    return model


def _convolutions(scope: Scope[Rows], config: WhisperConfig, host: Host) -> Callable[[], Rows]:
    """Even and odd frames pass the first one apart, so that all products have the same rows."""
    ops, width, num_bins = scope.ops, config.d_model, config.num_mel_bins

    def product(weight: Tensor, bias_of: str | None = None) -> Linear[Rows]:
        bias = scope.tensor(f"{bias_of}.bias", width) if bias_of else None
        return ops.linear(Projection(Floats(weight, scope.weights.dtype), bias))

    first = product(scope.tensor("conv1.weight", width, num_bins, TAPS).mT.flatten(1), "conv1")
    taps = scope.tensor("conv2.weight", width, width, TAPS).unbind(2)
    of_previous, of_own, of_next = product(taps[0]), product(taps[1], "conv2"), product(taps[2])
    frames = [ops.given_rows(partial(host.frames, parity), TAPS * num_bins) for parity in (0, 1)]
    gelu = ops.activation("gelu")
    delay = ops.collective(lambda x: functional.pad(x[:-1], (0, 0, 1, 0)))

    def convolved() -> Rows:
        even, odd = (gelu(first(each())) for each in frames)
        return gelu(of_previous(delay(odd), of_own(even, of_next(odd))))

    return convolved


def _attention(
    layer: Scope[Rows], width: int, name: str, parts: str, attend: Unary[Rows]
) -> Unary[Rows]:
    own, norm = layer.child(name), _norm(layer, f"{name}_layer_norm", width)
    project = _heads(own, parts, width)
    merge = layer.ops.linear(own.projection("out_proj", (width, width), has_bias=True))
    return lambda x: merge(attend(project(norm(x))), x)


def _heads(scope: Scope[Rows], parts: str, width: int) -> Linear[Rows]:
    """Side by side, those of "qkv" that are named. Keys have no bias."""
    shape = width, width
    return scope.ops.linear(
        *(scope.projection(f"{x}_proj", shape, has_bias=x != "k") for x in parts)
    )


def _feed_forward(
    layer: Scope[Rows], config: WhisperConfig, inner_size: int, between: Unary[Rows] = lambda x: x
) -> Unary[Rows]:
    ops, width = layer.ops, config.d_model
    norm = _norm(layer, "final_layer_norm", width)
    up = ops.linear(layer.projection("fc1", (inner_size, width), has_bias=True))
    activate = ops.activation(activation_named(config.activation_function))
    down = ops.linear(layer.projection("fc2", (width, inner_size), has_bias=True))
    return lambda x: down(between(activate(up(norm(x)))), x)


def _positions(scope: Scope[Rows], count: int, width: int) -> Callable[[], Rows]:
    table = scope.weights.floats(f"{scope.prefix}embed_positions", (count, width))
    return scope.ops.position_embedding(table)


def _norm(scope: Scope[Rows], name: str, width: int) -> Unary[Rows]:
    return scope.ops.layer_norm(scope.norm(name, width, has_bias=True), _NORM_EPSILON)


def _chain(stages: list[Unary[Rows]], x: Rows) -> Rows:
    return reduce(lambda rows, stage: stage(rows), stages, x)
