"""The models that the self-check compares, of one operation each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Generic, get_args

import torch
from torch import Tensor

from stanchion_worker.backends import probe_codes, probe_steps
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.probe_codes import RandomCodes, as_matrix
from stanchion_worker.backends.probe_steps import LONG_PROMPT, SHORT_PROMPT, VOCAB_SIZE
from stanchion_worker.operations import (
    Activation,
    BidirectionalSpec,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    FeedForward,
    Indexer,
    Norm,
    Operations,
    Projection,
    Router,
    Rows,
    StateSpace,
)
from stanchion_worker.weights.codes import Codes
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight

Model = Callable[[], Rows]
_DrawWeight = Callable[[int, int], Weight]  # of so many outputs and inputs

_WIDTH = 200
_NUM_EXPERTS = 9  # in groups of three, the least that Ascend's gating takes
_ALIGNED_WIDTH, _ALIGNED_INNER = 128, 64  # of quantised experts, to suit its fused SwiGLU
_HELD = range(4, 7)
_CHANNELS, _TAPS = 176, 4
_HEADS, _KEY_HEADS, _KEY_SIZE, _VALUE_SIZE = 4, 2, 32, 48  # of a recurrence


def probe_geometry(name: str, geometry: Geometry) -> Geometry:
    """With only the cache that this operation needs."""
    match name:
        case "attention":
            return probe_steps.with_two_layers_a_group(geometry)
        case "adapters":
            return replace(probe_steps.without_cache(geometry), max_loras=2, max_lora_rank=24)
        case "convolution":
            return probe_steps.with_state(geometry, (_TAPS - 1) * _CHANNELS)
        case "delta_rule" | "state_space":
            return probe_steps.with_state(geometry, _HEADS * _KEY_SIZE * _VALUE_SIZE)
    return probe_steps.without_cache(geometry)


class Probes(Generic[Rows]):
    """Two instances draw the same random weights."""

    def __init__(self, ops: Operations[Rows], geometry: Geometry) -> None:
        self._ops = ops
        self._geometry = geometry
        self._generator = torch.Generator().manual_seed(0)

    def of(self, name: str) -> Iterator[tuple[Model[Rows], int]]:
        """Each with the length of its prompt. Run one before taking the next."""
        if name != "attention":
            first, *variants = self._models(name)
            yield first, SHORT_PROMPT if name.endswith("_experts") else LONG_PROMPT
            yield from ((model, SHORT_PROMPT) for model in variants)
            return
        layers, num_groups = self._geometry.layers, len(self._geometry.groups)
        for layer in range(num_groups, len(layers)):
            if layers[layer].cross_length:
                yield self._cross_attention(layer), LONG_PROMPT
            else:
                attend = self._latent_attention if layers[layer].latent_size else self._attention
                yield attend(layer), LONG_PROMPT
        # Last, since a backend may answer these by giving up its own attention.
        for layer in range(num_groups):
            if not (layers[layer].latent_size or layers[layer].cross_length):
                yield self._sinks_and_shared_attention(layer), SHORT_PROMPT

    def _models(self, name: str) -> list[Model[Rows]]:
        ops = self._ops
        match name:
            case "embedding":
                return [self._feed(lambda x: x)]
            case "tied_embedding":
                embed, head = ops.tied_embedding(Projection(Floats(self._matrix(VOCAB_SIZE))))
                return [lambda: head(embed())]
            case "layer_norm":
                return [self._feed(ops.layer_norm(self._norm(_WIDTH), 1e-5))]
            case "rms_norm":
                return [self._feed(ops.rms_norm(self._random(_WIDTH), 1e-5))]
            case "slice_norms":
                norms = [self._norm(size) for size in (24, 24, 70)]
                return [self._feed(ops.slice_norms(norms, 1e-5))]
            case "linear":
                linear = ops.linear(self._projection(40), self._projection(_WIDTH - 40))
                return [self._feed(linear, _WIDTH, _WIDTH)]
            case "int8_linear":
                return [self._int8_linear()]
            case "quantised_linear":
                return self._quantised_products()
            case "swiglu":
                return [self._feed(ops.swiglu(self._projection(50), self._projection(50)))]
            case "experts" | "gating":
                return self._mixtures()
            case "int8_experts":
                return self._packed_mixtures([self._w8a8] * 4)
            case "quantised_experts":
                return self._quantised_mixtures()
            case "activation":
                variants = product(get_args(Activation), (False, True))
                return [self._feed(ops.activation(*each)) for each in variants]
            case "scale":
                return [self._feed(ops.scale(0.3))]
            case "soft_cap":
                return [self._feed(ops.soft_cap(1.5))]
            case "add":
                return [self._feed(ops.add, _WIDTH, _WIDTH)]
            case "multiply":
                return [self._feed(ops.multiply, _WIDTH, width) for width in (_WIDTH, 1)]
            case "columns":
                return [self._feed(ops.columns(range(21, 170)))]
            case "bidirectional_attention":
                return self._bidirectional_attentions()
            case "convolution":
                plain = Convolution(weight=self._random(_CHANNELS, _TAPS))
                whole = replace(plain, bias=self._random(_CHANNELS), activation="silu")
                return [self._feed(ops.convolution(1, spec)) for spec in (whole, plain)]
            case "delta_rule":
                return [self._delta_rule()]
            case "state_space":
                return [self._state_space()]
        return [self._feed(ops.logit_rows)]

    def _feed(self, apply: Callable[..., Rows], *widths: int) -> Model[Rows]:
        return self._feed_tables(apply, *(self._matrix(VOCAB_SIZE, x) for x in widths or [_WIDTH]))

    def _feed_tables(self, apply: Callable[..., Rows], *tables: Tensor) -> Model[Rows]:
        inputs = [self._ops.embedding(Floats(table)) for table in tables]
        return lambda: apply(*(embed() for embed in inputs))

    def _int8_linear(self) -> Model[Rows]:
        embed = self._whole_steps(_WIDTH)
        linear = self._ops.linear(Projection(self._w8a8(_WIDTH, _WIDTH), self._random(_WIDTH)))
        return lambda: linear(embed(), embed())

    def _w8a8(self, num_outputs: int, num_inputs: int) -> W8A8:
        values = (self._random(num_outputs, num_inputs) * 50).clamp(-128, 127).to(torch.int8)
        return W8A8(values, self._random(num_outputs).abs() / 256)

    def _quantised_products(self) -> list[Model[Rows]]:
        inputs = self._whole_steps(probe_codes.WIDTH)
        residual = self._whole_steps(VOCAB_SIZE)

        def models(matrix: Quantised) -> list[Model[Rows]]:
            gate, up = (
                Projection(matrix.part(slice(first, first + 30)), self._random(30))
                for first in (0, 40)
            )
            linear = self._ops.linear(Projection(matrix, self._random(VOCAB_SIZE)))
            swiglu = self._ops.swiglu(gate, up)
            embed, head = self._ops.tied_embedding(Projection(matrix))
            return [
                lambda: linear(inputs(), residual()),
                lambda: swiglu(inputs()),
                embed,
                lambda: head(
                    self._ops.logit_rows(inputs())
                ),  # so few rows have kernels of their own
            ]

        matrices = probe_codes.probe_matrices(VOCAB_SIZE, self._generator)
        return [model for matrix in matrices for model in models(matrix)]

    def _whole_steps(self, width: int) -> Model[Rows]:
        """Of one scale in every run of 16, so that any way of rounding them to int8 is exact."""
        table = (self._random(VOCAB_SIZE, width) * 40).round().clamp(-127, 127)
        table[:, ::8] = 127
        return self._ops.embedding(Floats(table / 128))

    def _attention(self, layer: int) -> Model[Rows]:
        return self._feed_tables(self._ops.attention(layer), self._heads(layer))

    def _cross_attention(self, layer: int) -> Model[Rows]:
        spec = self._geometry.layers[layer]
        queries = self._heads(layer)[:, : spec.num_heads * spec.head_size]
        return self._feed_tables(self._ops.shared_attention(layer), queries)

    def _sinks_and_shared_attention(self, layer: int) -> Model[Rows]:
        ops, spec = self._ops, self._geometry.layers[layer]
        # A backend may have another kernel for sinks, which a model without them need not pass.
        has_sinks = "attention_sinks" in (self._geometry.operations or ["attention_sinks"])
        attend = ops.attention(layer, self._random(spec.num_heads) + 2 if has_sinks else None)
        attend_again = ops.shared_attention(layer)
        queries = self._heads(layer)[:, : spec.num_heads * spec.head_size]
        return self._feed_tables(
            lambda x, y: ops.add(attend(x), attend_again(y)), self._heads(layer), queries
        )

    def _heads(self, layer: int) -> Tensor:
        """Queries, keys and values whose scores are near 1. Large ones would magnify a rounding."""
        spec = self._geometry.layers[layer]
        table = self._matrix(VOCAB_SIZE, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size)
        return table * float((spec.scale * spec.head_size**0.5) ** -0.5)

    def _latent_attention(self, layer: int) -> Model[Rows]:
        spec = self._geometry.layers[layer]
        rank = spec.latent_size or 0
        size = 128 if rank == 512 else 16  # DeepSeek's own, which may have kernels of their own
        key_up, value_up = self._matrix(2 * spec.num_heads * size, rank).view(2, -1, size, rank) / (
            4 * size**0.5
        )
        return self._feed_tables(
            self._ops.latent_attention(layer, key_up, value_up),
            self._matrix(VOCAB_SIZE, spec.num_heads * (size + spec.head_size - rank)),
            self._matrix(VOCAB_SIZE, spec.head_size),
            *(self._indexer_inputs(spec.indexer) if spec.indexer else []),
        )

    def _indexer_inputs(self, indexer: Indexer) -> list[Tensor]:
        """Merits are equal or far apart, so that no rounding changes which tokens are picked."""
        queries = torch.zeros(VOCAB_SIZE, indexer.num_heads, indexer.head_size)
        queries[..., -1] = self._random(VOCAB_SIZE, indexer.num_heads).round().abs()
        keys = torch.zeros(VOCAB_SIZE, indexer.head_size)
        keys[:, -1] = (self._random(VOCAB_SIZE) * 8).round()
        weights = self._random(VOCAB_SIZE, 1).sign().repeat(1, indexer.num_heads)
        return [queries.flatten(1), keys, weights]

    def _bidirectional_attentions(self) -> list[Model[Rows]]:
        plain = BidirectionalSpec(num_heads=2)
        local = replace(plain, rope_frequencies=tuple(0.7**index for index in range(20)), reach=9)
        biased = replace(plain, distance_bias=self._random(2, 15))
        specs = plain, local, biased
        return [self._feed(self._ops.bidirectional_attention(spec), 3 * 2 * 40) for spec in specs]

    def _delta_rule(self) -> Model[Rows]:
        spec = DeltaRule(
            num_key_heads=_KEY_HEADS,
            key_size=_KEY_SIZE,
            value_size=_VALUE_SIZE,
            rates=self._rates(),
            step_bias=self._random(_HEADS),
        )
        width = 2 * _KEY_HEADS * _KEY_SIZE + _HEADS * (_VALUE_SIZE + 2)
        return self._feed(self._ops.delta_rule(1, spec), width)

    def _state_space(self) -> Model[Rows]:
        spec = StateSpace(
            num_groups=_KEY_HEADS,
            key_size=_KEY_SIZE,
            value_size=_VALUE_SIZE,
            rates=self._rates(),
            step_bias=self._random(_HEADS),
            skips=self._random(_HEADS) * 8,
            step_limits=(0.2, 1.5),
        )
        width = 2 * _KEY_HEADS * _KEY_SIZE + _HEADS * (_VALUE_SIZE + 1)
        return self._feed(self._ops.state_space(1, spec), width)

    def _rates(self) -> Tensor:
        return -torch.logspace(-2, 0, _HEADS)

    def _mixtures(self) -> list[Model[Rows]]:
        ops, count = self._ops, _NUM_EXPERTS
        plain = Router(weight=self._random(count, _WIDTH) / 16, num_chosen=2)
        grouped = replace(plain, num_groups=3, num_chosen_groups=2, normalises=True)
        sigmoid = replace(grouped, is_sigmoid=True, choice_bias=self._random(count) / 8)
        biased = replace(grouped, bias=self._random(count), num_best_in_group=1, gain=1.5)
        narrow = replace(
            plain, weight=self._random(count, 40) / 8, expert_gains=self._random(count)
        )
        ungated = [replace(expert, gate=None) for expert in self._experts()]
        routed_apart = ops.experts(narrow, ungated, "relu2")
        weighing = replace(plain, is_sigmoid=True, weighs_inputs=True)
        partly_held = ops.experts(replace(sigmoid, held=_HELD), self._experts(len(_HELD)))
        return [
            self._feed(ops.experts(sigmoid, self._experts()), _WIDTH, _WIDTH),
            self._feed(ops.experts(biased, self._experts(), ClampedSwiglu(2.0, 1.7))),
            self._feed(lambda x, y: routed_apart(x, routed_on=y), _WIDTH, 40),
            self._feed(ops.experts(weighing, self._experts(), "gelu_tanh")),
            self._feed(partly_held, _WIDTH, _WIDTH),
        ]

    def _quantised_mixtures(self) -> list[Model[Rows]]:
        def drawn(arrange: Callable[[RandomCodes], Codes]) -> _DrawWeight:
            return lambda *shape: as_matrix(arrange(RandomCodes(shape, self._generator)))

        return self._packed_mixtures(
            [
                drawn(lambda draw: draw.symmetric("int4", 2**-5)),
                drawn(lambda draw: draw.symmetric("int5", 2**-6)),
                drawn(lambda draw: draw.with_zeros("int4", 32, 2**-5)),
                drawn(lambda draw: draw.with_zeros("int8", draw.width, 2**-9)),
            ]
        )

    def _packed_mixtures(self, weights: list[_DrawWeight]) -> list[Model[Rows]]:
        """A plain mixture, and a biased one that is partly held. Each takes two of `weights`."""
        width, inner = _ALIGNED_WIDTH, _ALIGNED_INNER

        def expert(inward: _DrawWeight, outward: _DrawWeight, is_biased: bool) -> FeedForward:
            matrices = inward(inner, width), inward(inner, width), outward(width, inner)
            return FeedForward(
                *(Projection(x, self._random(len(x)) if is_biased else None) for x in matrices)
            )

        inputs = self._whole_steps(width)
        router = Router(weight=self._random(_NUM_EXPERTS, width) / 4, num_chosen=2)
        whole = self._ops.experts(
            replace(router, weight=router.weight[: len(_HELD)]),
            [expert(weights[0], weights[1], is_biased=False) for _ in _HELD],
        )
        part = self._ops.experts(
            replace(router, held=_HELD),
            [expert(weights[2], weights[3], is_biased=True) for _ in _HELD],
        )
        return [lambda: whole(inputs()), lambda: part(inputs(), inputs())]

    def _experts(self, count: int = _NUM_EXPERTS) -> list[FeedForward]:
        return [
            FeedForward(self._projection(24), self._projection(24), self._projection(_WIDTH, 24))
            for _ in range(count)
        ]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _matrix(self, num_rows: int, num_columns: int = _WIDTH) -> Tensor:
        return self._random(num_rows, num_columns).to(self._geometry.weight_dtype)

    def _projection(self, num_outputs: int, num_inputs: int = _WIDTH) -> Projection:
        weight = Floats(self._matrix(num_outputs, num_inputs) / 8)
        return Projection(weight, self._random(num_outputs))

    def _norm(self, size: int) -> Norm:
        return Norm(self._random(size), self._random(size))
