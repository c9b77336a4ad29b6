"""Chooses between a built-in family and transformers' own code for a model."""

import logging
import pkgutil
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint import text_part
from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.dry_run import DryRun
from stanchion_worker.models.families import DECODERS
from stanchion_worker.models.hidden_relay import HiddenRelay
from stanchion_worker.models.image_feed import ImageFeed
from stanchion_worker.models.mtp import build_with_mtp
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.spec import ModelSpec, context_length
from stanchion_worker.operations import AttentionSpec, CacheNeeds
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.int4 import Int4Reader
from stanchion_worker.weights.json_files import read_as
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.registry import open_weights

log = logging.getLogger(__name__)

_REMEDY = "give a model in Hugging Face's layout"
_SAMPLING_STEP = 97  # between the rows by which two tables are told apart
_OUTPUT_MATRIX = re.compile(r"lm_head\.(weight|qweight|weight_packed)")


class _Config(msgspec.Struct):
    architectures: list[str] | None = None


class _Tower(msgspec.Struct):
    deepstack_visual_indexes: list[int] | None = None


class _WithTower(msgspec.Struct):
    vision_config: _Tower | None = None


def read_family(folder: Path, architecture: str | None = None) -> Decoder | None:
    """Of the given architecture, or else of the one that config.json names."""
    path = folder / "config.json"
    names = [architecture] if architecture else read_as(path, _Config, _REMEDY).architectures
    if not names or names[0] not in DECODERS:
        return None
    model_type = read_as(path, dict[str, Any], _REMEDY, text_part.text_settings).get("model_type")
    family: type[Decoder] = pkgutil.resolve_name(DECODERS[names[0]]).for_model_type(model_type)

    def settings(config: dict[str, Any]) -> dict[str, Any]:
        given = text_part.text_settings(config)
        aliases = family.ALIASES.items()
        return given | {field: given[key] for key, field in aliases if given.get(key) is not None}

    return read_as(path, family, _REMEDY, settings)


def read_spec(options: RunnerOptions) -> ModelSpec:
    family = read_family(options.folder)
    if options.loads_mtp and not (family and family.HAS_MTP):
        raise StartupError(
            "multi-token prediction (mtp) is not supported in this model's family; use another "
            "method in --speculative-config, or DeepSeek-V3, GLM-4 MoE, Qwen3.5 or Qwen3-Next"
        )
    if family is None:
        weights = open_weights(
            options.folder, options.dtype, options.quantization, options.num_threads
        )
        # Not at the top: transformers' modelling code takes seconds to import.
        from stanchion_worker.models.fallback.loading import read_fallback_spec

        return read_fallback_spec(options, weights)
    if options.takes_images:
        family = msgspec.structs.replace(family, image_feed=_image_feed(options.folder, family))
    if options.loads_mtp:
        relay = HiddenRelay()
        spec = family_spec(options, family, partial(build_with_mtp, relay))
        spec = replace(spec, relay=relay, is_static=False)  # a graph would not replay the relay
    else:
        spec = family_spec(options, family, type(family).build)
    head_weights = len(options.shard.part(family.vocab_size)) * family.hidden_size
    return replace(spec, multiplications_per_token=spec.multiplications_per_token - head_weights)


def _image_feed(folder: Path, family: Decoder) -> ImageFeed:
    if not family.DEEPSTACK:
        return ImageFeed(family.hidden_size)
    tower = read_as(folder / "config.json", _WithTower, _REMEDY).vision_config or _Tower()
    stated = tower.deepstack_visual_indexes
    return ImageFeed(family.hidden_size, len(family.DEEPSTACK if stated is None else stated))


def family_spec(
    options: RunnerOptions,
    family: Decoder,
    build: Callable[[Decoder, Scope[Any]], Callable[[], Any]],
) -> ModelSpec:
    """`build` is given the family as it is served, and is like its `build` or `hidden_states`."""
    length = context_length(family.num_positions, options.max_model_len)
    weights = open_weights(
        options.folder, options.dtype, options.quantization, options.num_threads, options.loads_mtp
    )
    source = weights.source.renamed({**text_part.RENAMES, **family.RENAMES})
    weights = replace(weights, source=source)
    # Rounding at load may give the two tables different widths, and so make equal ones differ.
    stored = WeightReader(source, weights.dtype) if isinstance(weights, Int4Reader) else weights
    is_tied = family.tie_word_embeddings and not _has_own_output_layer(stored, family)
    family = msgspec.structs.replace(family, served_length=length, tie_word_embeddings=is_tied)
    if isinstance(weights, Int4Reader):
        last_layer = f"model.layers.{family.num_hidden_layers - 1}."
        weights = replace(weights, output_module=family.output_module, last_layer=last_layer)
    shard = options.shard
    # One pool layout serves all stages, so each rank learns what the others cache.
    runs = [DryRun() for _ in range(shard.num_stages)]
    scopes = [Scope(run, weights, replace(shard, stage=stage)) for stage, run in enumerate(runs)]
    for scope in scopes:
        build(family, scope)()
    stages, needs = _cache_needs(scopes, length), runs[shard.stage]
    has_experts = any("experts" in run.operations for run in runs)
    splits_experts = shard.has_whole_experts and shard.num_ranks > 1
    if splits_experts and not has_experts and not shard.group_rank:
        log.warning("--enable-expert-parallel has no effect, since the model has no experts")
    if shard.has_whole_experts and has_experts and not splits_experts and not shard.group_rank:
        log.warning(
            "--enable-expert-parallel divides experts only among the ranks of "
            "--tensor-parallel-size, so each worker holds all of them; raise that to divide them"
        )
    return ModelSpec(
        layers=stages[shard.stage].layers,
        states=stages[shard.stage].states,
        stages=stages if len(stages) > 1 else (),
        weight_dtype=weights.dtype,
        vocab_size=family.vocab_size,
        context_length=length,
        arithmetic=(
            *_rope_choice(family.rope),
            *weights.arithmetic,
            *(["whole experts"] if splits_experts and has_experts else []),
        ),
        num_weights=needs.num_weights,
        packed_bytes=needs.packed_bytes,
        num_looked_up=needs.num_looked_up,
        multiplications_per_token=sum(run.num_multiplications for run in runs),
        is_static=True,
        operations={*needs.operations, "sample"},
        build=lambda ops: build(family, Scope(ops, weights, shard)),
        begin_step=family.image_feed.begin if family.image_feed else None,
    )


def _cache_needs(stages: list[Scope[Any]], length: int) -> tuple[CacheNeeds, ...]:
    if not any(scope.layers for scope in stages):
        raise StartupError("a model without attention is not supported; use one with some")
    if not all(scope.layers or scope.states for scope in stages):
        raise StartupError(
            f"--pipeline-parallel-size is {len(stages)}, which leaves a stage neither attention "
            "nor a recurrent layer; give fewer stages"
        )

    def served(spec: AttentionSpec) -> AttentionSpec:
        """A window that holds the whole context is none, which more kernels can serve."""
        return replace(spec, window=None) if spec.window and spec.window.size >= length else spec

    return tuple(CacheNeeds(tuple(map(served, x.layers)), tuple(x.states)) for x in stages)


def _has_own_output_layer(weights: WeightReader, family: Decoder) -> bool:
    """A checkpoint with a tower may be saved as tied although its text part is not."""
    if not any(_OUTPUT_MATRIX.fullmatch(name) for name in weights.source.entries):
        return False
    shape, rows = (family.vocab_size, family.hidden_size), slice(None, None, _SAMPLING_STEP)
    head, table = (
        weights.weight(module, shape).part(rows).dequantised(torch.float32)
        for module in ("lm_head", "model.embed_tokens")
    )
    return not head.equal(table)


def _rope_choice(rope: RopeParameters) -> tuple[str, ...]:
    # A GGUF file states a fixed scaling, such as Llama 3's, as one set of factors.
    if rope.kind != "longrope" or rope.short_factor == rope.long_factor:
        return ()
    original = rope.original_max_position_embeddings
    if rope.is_long:
        log.info(
            "Long rope uses its long factors at every length, so that a cached prefix stays valid; "
            "--max-model-len %d selects the short ones",
            original,
        )
        return ("rope's long factors",)
    log.info("Long rope uses its short factors, as the context is within %d tokens", original)
    return ("rope's short factors",)
