"""What adapter_config.json says of the arithmetic. The tensors tell which modules are adapted."""

import json
import math
import re
from functools import partial
from typing import Annotated, Any

import msgspec
import regex

from stanchion_worker.adapters.errors import MERGE, SAVE_AGAIN, UnusableError
from stanchion_worker.checkpoint.adapter_files import CONFIG

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # which leaves out NaN

_MATCH_S = 1.0
_NOT_COMPUTED = {
    "use_dora": "is DoRA",
    "lora_bias": "has trained biases",
    "trainable_token_indices": "has trained embeddings of its own",
    "layer_replication": "repeats layers",
    "alora_invocation_tokens": "is an activated LoRA",
}
# PEFT names the setting of each variant so. These few matter only in training.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_OF_TRAINING = re.compile(r"(astra|corda|eva|loftq|lora_ga|megatron|runtime|velora)_config")
# Any other takes its initial update out of the model's own weights.
_PLAIN_INITIALISATIONS = {"true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"}


class PeftConfig(msgspec.Struct, frozen=True):
    """With PEFT's defaults."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_parameters: list[str] | None = None  # such as stacks of experts
    init_lora_weights: bool | str | None = True
    base_model_name_or_path: str | None = None  # only a hint, since a quantised copy may be served

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self.target_parameters or ())

    def rank(self, module: str) -> int:
        pattern = self.rank_pattern or {}
        return pattern.get(_first_match(pattern, module), self.r)

    def scale(self, module: str) -> float:
        pattern, rank = self.alpha_pattern or {}, self.rank(module)
        alpha = pattern.get(_first_match(pattern, module), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(content: bytes) -> PeftConfig:
    try:
        fields = msgspec.convert(json.loads(content), dict[str, Any])
        _check_kind(fields)
        config = msgspec.convert(fields, PeftConfig)
    except (ValueError, RecursionError) as error:
        raise UnusableError(f"has a damaged {CONFIG} ({error}); {SAVE_AGAIN}") from None
    if str(start := config.init_lora_weights).lower() not in _PLAIN_INITIALISATIONS:
        raise UnusableError(
            f"was trained on weights that its initialisation changed (init_lora_weights is "
            f"{start}); save it with path_initial_model_for_weight_conversion, or {MERGE}"
        )
    return config


def _check_kind(fields: dict[str, Any]) -> None:
    if "peft_type" not in fields:
        raise UnusableError(f"has no peft_type in its {CONFIG}; give one that PEFT has saved")
    if (kind := fields["peft_type"]) != "LORA":
        raise UnusableError(
            f"is of the kind {kind!r} (peft_type), and only LORA is served; {MERGE}"
        )
    for key, value in fields.items():
        is_variant = _VARIANT.fullmatch(key) and not _OF_TRAINING.fullmatch(key)
        if value and key != "use_rslora" and (is_variant or key in _NOT_COMPUTED):
            what = _NOT_COMPUTED.get(key, "is a variant of LoRA")
            raise UnusableError(f"{what} ({key}), which is not supported; {MERGE}")


def _first_match(patterns: dict[str, Any], module: str) -> str:
    """A pattern is a regular expression for the end of a name, from a dot on."""
    try:
        # Unlike `re`, it lets go of the GIL, which the step thread needs.
        match = partial(regex.match, string=module, concurrent=True, timeout=_MATCH_S)
        return next((x for x in patterns if match(rf"(.*\.)?({x})$")), module)
    except TimeoutError:
        raise UnusableError(
            f"has a rank_pattern or alpha_pattern that takes too long to match; simplify it in "
            f"its {CONFIG}"
        ) from None
    except regex.error as error:
        raise UnusableError(
            f"has a rank_pattern or alpha_pattern that is no regular expression ({error}); "
            f"correct its {CONFIG}"
        ) from None
