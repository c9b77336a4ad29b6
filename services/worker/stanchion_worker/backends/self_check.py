"""Compares each of a backend's operations with the portable one, before weights are packed."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import product
from typing import Any, Generic, get_args

import numpy as np
import torch
from torch import Tensor

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.operations import (
    Activation,
    BidirectionalSpec,
    FeedForward,
    Norm,
    Operations,
    Projection,
    Router,
    Rows,
)
from stanchion_worker.plan import BlockCopy, Chunk, Draw, StepPlan, Window
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats

OPERATIONS = (
    *("embedding", "tied_embedding", "layer_norm", "rms_norm", "slice_norms"),
    *("linear", "int8_linear", "swiglu", "experts", "activation", "scale", "add"),
    *("bidirectional_attention", "attention", "logit_rows", "sample"),
)

# Builds the backend under test, with the named operations left to the portable one.
BackendFactory = Callable[[Geometry, Set[str]], Backend[Any]]

_VOCAB_SIZE = 75
_WIDTH = 200
_LONG_PROMPT = 270  # more than one span of the native attention
_STEP_TOKENS = 288
_WINDOW = 100  # short enough for that prompt to feel


def find_faults(
    make_backend: BackendFactory, geometry: Geometry, tolerance: float
) -> dict[str, str]:
    """What is wrong, by operation. `tolerance` is relative to an output's largest value."""
    specs = dict.fromkeys(
        replace(x, window=x.window and Window(_WINDOW, x.window.is_fixed)) for x in geometry.layers
    )
    geometry = replace(
        geometry, layers=(*specs, *specs), max_step_tokens=_STEP_TOKENS, agreed_layout=None
    )
    faults = {}
    for name in OPERATIONS:
        if name not in (geometry.operations or OPERATIONS):
            continue
        reference = PortableBackend(geometry, torch.device("cpu"))
        try:
            backend = make_backend(geometry, set(OPERATIONS) - {name})
            if name == "sample":
                fault = _compare_samples(backend, reference)
            else:
                fault = _compare_outputs(name, backend, reference, geometry, tolerance)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        if fault:
            faults[name] = fault
    return faults


def _compare_outputs(
    name: str, backend: Backend[Any], reference: Backend[Any], geometry: Geometry, tolerance: float
) -> str | None:
    num_blocks = _LONG_PROMPT // geometry.block_size + 4
    models = (_Probes(each, geometry).models(name) for each in (backend, reference))
    for model, reference_model in zip(*models, strict=True):
        run = backend.prepare(model, num_blocks)
        run_reference = reference.prepare(reference_model, num_blocks)
        for plan in _plans(geometry.block_size, num_blocks):
            actual, expected = run(plan).cpu(), run_reference(plan)
            error = float((actual - expected).abs().max() / expected.abs().max())
            if not error <= tolerance:
                return f"it differs from the reference by {error:.2g}, more than {tolerance:.2g}"
    return None


def _plans(block_size: int, num_blocks: int) -> Iterator[StepPlan]:
    """A prompt; then its next token, beside a sequence that reuses a prefix ending mid-block."""
    tokens = [7 * position % _VOCAB_SIZE for position in range(_LONG_PROMPT)]
    table = list(reversed(range(2, num_blocks)))
    yield StepPlan(tokens, [Chunk(0, _LONG_PROMPT, table)], [], [0, _LONG_PROMPT - 1])
    num_shared, num_copied = divmod(21, block_size)
    yield StepPlan(
        tokens[:6],
        [Chunk(_LONG_PROMPT, 1, table), Chunk(21, 5, [*table[:num_shared], 0])],
        [BlockCopy(table[num_shared], 0, num_copied)],
        [0, 5],
    )


class _Probes(Generic[Rows]):
    """Models of one operation each. Two instances draw the same random weights."""

    def __init__(self, ops: Operations[Rows], geometry: Geometry) -> None:
        self._ops = ops
        self._geometry = geometry
        self._generator = torch.Generator().manual_seed(0)

    def models(self, name: str) -> list[Callable[[], Rows]]:
        ops, layers = self._ops, self._geometry.layers
        match name:
            case "embedding":
                return [self._feed(lambda x: x)]
            case "tied_embedding":
                embed, head = ops.tied_embedding(Projection(Floats(self._matrix(_VOCAB_SIZE))))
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
            case "swiglu":
                return [self._feed(ops.swiglu(self._projection(50), self._projection(50)))]
            case "experts":
                return [self._feed(self._experts(), _WIDTH, _WIDTH)]
            case "activation":
                variants = product(get_args(Activation), (False, True))
                return [self._feed(ops.activation(*each)) for each in variants]
            case "scale":
                return [self._feed(ops.scale(0.3))]
            case "add":
                return [self._feed(ops.add, _WIDTH, _WIDTH)]
            case "bidirectional_attention":
                return [
                    self._feed(
                        ops.bidirectional_attention(BidirectionalSpec(num_heads=2)), 3 * 2 * 40
                    )
                ]
            case "attention":  # the second layer of each group
                return [self._attention(layer) for layer in range(len(layers) // 2, len(layers))]
        return [self._feed(ops.logit_rows)]

    def _feed(self, apply: Callable[..., Rows], *widths: int) -> Callable[[], Rows]:
        tables = (self._matrix(_VOCAB_SIZE, width) for width in widths or [_WIDTH])
        inputs = [self._ops.embedding(Floats(table)) for table in tables]
        return lambda: apply(*(embed() for embed in inputs))

    def _int8_linear(self) -> Callable[[], Rows]:
        """Its inputs are whole steps of one scale, so that any way of rounding them is exact."""
        table = (self._random(_VOCAB_SIZE, _WIDTH) * 40).round().clamp(-127, 127)
        table[:, ::8] = 127
        embed = self._ops.embedding(Floats(table / 128))
        values = (self._random(_WIDTH, _WIDTH) * 50).clamp(-128, 127).to(torch.int8)
        weight = W8A8(values, self._random(_WIDTH).abs() / 256)
        linear = self._ops.linear(Projection(weight, self._random(_WIDTH)))
        return lambda: linear(embed(), embed())

    def _attention(self, layer: int) -> Callable[[], Rows]:
        spec, size = self._geometry.layers[layer], 16
        if not (rank := spec.latent_size):
            width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size
            return self._feed(self._ops.attention(layer), width)
        key_up, value_up = (
            self._matrix(2 * spec.num_heads * size, rank).view(2, -1, size, rank) / 16
        )
        attend = self._ops.latent_attention(layer, key_up, value_up)
        return self._feed(attend, spec.num_heads * (size + spec.head_size - rank), spec.head_size)

    def _experts(self) -> Callable[..., Rows]:
        router = Router(
            weight=self._random(6, _WIDTH) / 16,
            num_chosen=2,
            is_sigmoid=True,
            choice_bias=self._random(6) / 8,
            num_groups=3,
            num_chosen_groups=2,
            normalises=True,
        )
        downs = (Projection(Floats(self._matrix(_WIDTH, 24) / 8)) for _ in range(6))
        return self._ops.experts(
            router, [FeedForward(self._projection(24), self._projection(24), d) for d in downs]
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _matrix(self, num_rows: int, num_columns: int = _WIDTH) -> Tensor:
        return self._random(num_rows, num_columns).to(self._geometry.weight_dtype)

    def _projection(self, num_outputs: int) -> Projection:
        return Projection(Floats(self._matrix(num_outputs) / 8), self._random(num_outputs))

    def _norm(self, size: int) -> Norm:
        return Norm(self._random(size), self._random(size))


def _compare_samples(backend: Backend[Any], reference: Backend[Any]) -> str | None:
    logits = torch.randn(2, _VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    settings: Sequence[Sampling] = (
        Sampling(temperature=0),
        Sampling(temperature=0.7),
        Sampling(top_k=9, top_p=0.8),
        Sampling(top_p=0.6, min_p=0.1),
        Sampling(logit_bias={3: 4.0}, repetition_penalty=1.5, presence_penalty=1),
    )
    draws = [
        Draw(row, sampling, position=position, mask=mask, output_counts={3: 2})
        for row, mask in enumerate((None, np.full(3, 0x5A5A5A5A, np.int32)))
        for position, sampling in enumerate(settings)
    ]
    same = backend.sample(logits, draws) == reference.sample(logits, draws)
    return None if same else "it draws other tokens than the reference"
