"""Loads a model through transformers, or says why it cannot be served."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.device_errors import summary
from stanchion_worker.models.fallback.comparison import check_backend, compare_with_own_pass
from stanchion_worker.models.fallback.inspection import Inspection, UnsuitableError, inspect_model
from stanchion_worker.models.fallback.interface import IMPLEMENTATION
from stanchion_worker.models.fallback.paged_model import PagedModel
from stanchion_worker.models.spec import ModelSpec, context_length
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.weight import Floats

log = logging.getLogger(__name__)


def read_fallback_spec(options: RunnerOptions, weights: WeightReader) -> ModelSpec:
    name = "this model"
    try:
        config = _read_config(options)
        name = (config.architectures or [config.model_type])[0]
        if options.shard.num_ranks > 1:
            raise UnsuitableError("is not built in, which --tensor-parallel-size needs")
        if type(weights) is not WeightReader:
            raise UnsuitableError("is not built in, which a quantised checkpoint needs")
        model = _read_model(config, weights.dtype, options)
        limit = _num_positions(config.get_text_config(), options.max_model_len)
        length = context_length(limit, options.max_model_len)
        with _threads(options.num_threads):
            found = inspect_model(model, weights.dtype)
            _check_windows(config.get_text_config(), found, length)
            # Code that takes a token's row in the step for its position goes as far as a step does.
            reach = min(max(length, options.max_step_tokens), limit)
            sample = compare_with_own_pass(model, found, length, reach)
    except UnsuitableError as error:
        raise StartupError(f"{name} cannot be served: it {error}") from None
    except StartupError:
        raise
    except Exception as error:  # a model's code may raise anything
        raise StartupError(
            f"{name} cannot be served: transformers fails to run it as a causal model with paged "
            f"attention ({type(error).__name__}: {summary(error)})"
        ) from error
    log.info("%s is not built in, so it runs by its code in transformers", name)
    return ModelSpec(
        layers=found.layers,
        weight_dtype=weights.dtype,
        vocab_size=found.vocab_size,
        context_length=length,
        num_weights={Floats: model.num_parameters()},
        multiplications_per_token=model.num_parameters(exclude_embeddings=True),
        is_static=False,
        operations={"embedding", "linear", "attention", "sample"},
        build=lambda ops: ops.torch_model(PagedModel(model, found, ops), found.vocab_size),
        check=partial(check_backend, name, sample, options.max_step_tokens),
    )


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
    return config


def _read_model(config: Any, dtype: torch.dtype, options: RunnerOptions) -> Any:
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.folder,
        config=config,
        dtype=dtype,
        attn_implementation=IMPLEMENTATION,
        trust_remote_code=options.trust_remote_code,
        use_safetensors=True,
        output_loading_info=True,
    )
    model, report = loaded
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers
        raise UnsuitableError(f"lacks the tensor {min(missing)}")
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


def _check_windows(config: Any, found: Inspection, length: int) -> None:
    # Many models apply a window through the mask alone, which the interface never sees.
    windows = set(found.windows)
    if set(getattr(config, "layer_types", None) or ["unstated"]) != {"full_attention"}:
        names = "sliding_window", "attention_chunk_size"
        windows |= {window for name in names if (window := getattr(config, name, None))}
    if (shortest := min(windows, default=length)) < length:
        raise StartupError(
            f"this model's sliding-window attention is not supported; give --max-model-len "
            f"{shortest}, within which it equals full attention"
        )
