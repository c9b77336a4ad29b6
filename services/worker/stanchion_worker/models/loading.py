"""Chooses between a built-in family and transformers' own code for a model."""

import pkgutil
from dataclasses import replace
from pathlib import Path

import msgspec

from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.dry_run import DryRun
from stanchion_worker.models.families import DECODERS
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.spec import ModelSpec, context_length
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.json_files import read_as
from stanchion_worker.weights.registry import open_weights

_REMEDY = "give a model in Hugging Face's layout"


class _Config(msgspec.Struct):
    architectures: list[str] | None = None


def read_family(folder: Path) -> Decoder | None:
    path = folder / "config.json"
    names = read_as(path, _Config, _REMEDY).architectures
    name = DECODERS.get(names[0]) if names else None
    return read_as(path, pkgutil.resolve_name(name), _REMEDY) if name else None


def read_spec(options: RunnerOptions) -> ModelSpec:
    family, weights = read_family(options.folder), open_weights(options.folder, options.dtype)
    if family is None:
        # Not at the top: transformers' modelling code takes seconds to import.
        from stanchion_worker.models.fallback.loading import read_fallback_spec

        return read_fallback_spec(options, weights)
    length = context_length(family.num_positions, options.max_model_len)
    scope = Scope(needs := DryRun(), weights, options.shard)
    family.build(scope)()
    head_weights = len(options.shard.part(family.vocab_size)) * family.hidden_size
    # A window that holds the whole context is none, which more kernels can serve.
    layers = (
        replace(x, window=None) if x.window and x.window.size >= length else x for x in scope.layers
    )
    return ModelSpec(
        layers=tuple(layers),
        states=tuple(scope.states),
        weight_dtype=weights.dtype,
        vocab_size=family.vocab_size,
        context_length=length,
        num_weights=needs.num_weights,
        multiplications_per_token=needs.num_multiplications - head_weights,
        is_static="experts" not in needs.operations and not scope.states,
        operations={*needs.operations, "sample"},
        build=lambda ops: family.build(Scope(ops, weights, options.shard)),
    )
