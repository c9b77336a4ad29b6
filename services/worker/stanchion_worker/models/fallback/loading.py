"""Loads a model through transformers, or says why it cannot be served."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from transformers import cache_utils

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.device_errors import summary
from stanchion_worker.models.dry_run import DryRun
from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.comparison import check_backend, compare_with_own_pass
from stanchion_worker.models.fallback.constants import unround_constants
from stanchion_worker.models.fallback.errors import UnsuitableError
from stanchion_worker.models.fallback.inspection import Inspection, inspect_model
from stanchion_worker.models.fallback.linear_layers import projections
from stanchion_worker.models.fallback.paged_model import PagedModel
from stanchion_worker.models.fallback.quantised_layers import (
    read_quantised_model,
    widen_layers_not_called,
)
from stanchion_worker.models.spec import ModelSpec, context_length
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.int4 import Int4Reader
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.w8a8 import W8A8Reader
from stanchion_worker.weights.weight import Floats

log = logging.getLogger(__name__)

# Only their text parts are loaded: the rest needs further packages, or adds masks for images.
_WRAPPERS = {"gemma3n": "gemma3n_text", "gemma4_unified": "gemma4_unified_text"}
_TEXT_PART = {r"^model\.language_model\.": "model."}
_KEYS_AND_VALUES = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.DummyLayer,  # of a layer that caches nothing itself
)


def read_fallback_spec(options: RunnerOptions, weights: WeightReader) -> ModelSpec:
    name = "this model"
    try:
        config = _read_config(options)
        name = (config.architectures or [config.model_type])[0]
        if options.shard.num_ranks > 1:
            raise UnsuitableError("is not built in, which --tensor-parallel-size needs")
        if options.shard.num_stages > 1:
            raise UnsuitableError("is not built in, which --pipeline-parallel-size needs")
        if type(weights) is W8A8Reader:  # which has norms and biases of its own
            raise UnsuitableError("is not built in, which a checkpoint of msmodelslim's needs")
        _check_cache(config)
        model = _read_model(config, weights, options)
        limit = _num_positions(config.get_text_config(), options.max_model_len)
        length = context_length(limit, options.max_model_len)
        with _threads(options.num_threads):
            found = inspect_model(model, weights.dtype, length)
            widen_layers_not_called(model, found.called, weights.dtype)
            # Code that takes a token's row in the step for its position goes as far as a step does.
            reach = min(max(length, options.max_step_tokens), limit)
            sample = compare_with_own_pass(model, found, length, reach)
    except UnsuitableError as error:
        raise StartupError(f"{name} cannot be served: it {error}") from None
    except StartupError:
        raise
    except Exception as error:  # a model's code may raise anything
        if error.args == (interface.WITHOUT_MASKS,):  # from a table of its own attention classes
            raise StartupError(f"{name} cannot be served: it {interface.NOT_USED}") from None
        raise StartupError(
            f"{name} cannot be served: transformers fails to run it as a causal model with paged "
            f"attention ({type(error).__name__}: {summary(error)})"
        ) from error
    log.info("%s is not built in, so it runs by its code in transformers", name)
    # A window that holds the whole context is none, which more kernels can serve.
    layers = tuple(
        replace(x, window=None) if x.window and x.window.size >= length else x for x in found.layers
    )
    rounding = weights if isinstance(weights, Int4Reader) else None
    needs = _count_weights(model, found, rounding)
    for index, sinks in enumerate(found.sinks):
        needs.attention(index, sinks)
    return ModelSpec(
        layers=layers,
        weight_dtype=weights.dtype,
        vocab_size=found.vocab_size,
        context_length=length,
        arithmetic=weights.arithmetic,
        num_weights=needs.num_weights,
        packed_bytes=needs.packed_bytes,
        num_looked_up=needs.num_looked_up,
        multiplications_per_token=model.num_parameters(exclude_embeddings=True),
        is_static=False,
        operations={*needs.operations, "sample"},
        build=lambda ops: ops.torch_model(
            PagedModel(model, found, ops, rounding), found.vocab_size
        ),
        check=partial(check_backend, name, sample, len(set(layers)), options.max_step_tokens),
    )


def _count_weights(model: Any, found: Inspection, rounding: Int4Reader | None) -> DryRun:
    needs, table = DryRun(), model.get_input_embeddings().weight
    needs.num_weights[Floats] = model.num_parameters()
    for projection, module in projections(model, found.called, found.dtype, rounding):
        if not isinstance(projection.weight, Floats):
            needs.linear(projection)
            if module.weight is not table:  # which stays, for the embedding
                needs.num_weights[Floats] -= module.weight.numel()
    return needs


def _read_config(options: RunnerOptions) -> Any:
    fields, _ = transformers.PreTrainedConfig.get_config_dict(options.folder)
    is_known = fields.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in fields and not is_known and not options.trust_remote_code:
        raise UnsuitableError(
            "needs the Python code that comes with it; read that, then give --trust-remote-code"
        )
    config = transformers.AutoConfig.from_pretrained(
        options.folder, trust_remote_code=options.trust_remote_code
    )
    if config.is_encoder_decoder:
        raise UnsuitableError("has an encoder")
    if config.model_type in _WRAPPERS:
        config.text_config.architectures = config.architectures
        return config.text_config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and "auto_map" not in fields:
        raise UnsuitableError(
            f"is not built in, and transformers has no causal model of the type {config.model_type}"
        )
    return config


def _check_cache(config: Any) -> None:
    """What a layer keeps beside keys and values may matter only in a long text."""
    for index, layer in enumerate(transformers.DynamicCache(config=config).layers):
        if isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin):
            what = "a recurrent or convolution state"
        elif type(layer) not in _KEYS_AND_VALUES:
            what = f"more than keys and values ({type(layer).__name__})"
        else:
            continue
        raise UnsuitableError(f"keeps {what} in layer {index}, which only a built-in family can")


def _read_model(config: Any, weights: WeightReader, options: RunnerOptions) -> Any:
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    settings: dict[str, Any] = {
        "dtype": weights.dtype,
        "attn_implementation": interface.WITHOUT_MASKS,
        "trust_remote_code": options.trust_remote_code,
        "key_mapping": _TEXT_PART if config.model_type in _WRAPPERS.values() else None,
        "output_loading_info": True,
    }
    if type(weights) is WeightReader or isinstance(weights, Int4Reader):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.folder, config=config, use_safetensors=True, **settings
        )
    else:
        loaded = read_quantised_model(config, weights, **settings)
    model, report = loaded
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise UnsuitableError(f"lacks the tensor {min(missing)}")
    unround_constants(model)
    return model.eval().requires_grad_(False)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """The cpu backend leaves torch one thread, but its own have nothing to do yet."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _num_positions(config: Any, max_model_len: int | None) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None) or max_model_len
    if limit is None:
        raise UnsuitableError("states no context length; give --max-model-len")
    return limit
