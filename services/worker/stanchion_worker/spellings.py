"""Reads a setting's value as vLLM's users write it, in a flag, a variable or Python."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import get_args

from pydantic_core import PydanticCustomError

from stanchion_worker.runner import CacheType, Quantization

_BLOCK_MULTIPLE = 16
_COUNT = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE)

_WEIGHT_TYPES = {"half": "float16", "float": "float32"}
_CACHE_TYPES = {
    "bfloat16": "auto",  # each backend's own has 16 bits too, and no less range
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), "fp8"),
    **dict.fromkeys(("fp8_per_token_head", "int8_per_token_head"), "fp8"),
}
_QUANTIZATIONS = {
    "auto_awq": "awq",
    "auto_gptq": "gptq",
    "compressed_tensors": "compressed-tensors",
    "gpt_oss_mxfp4": "mxfp4",
    "inc": "auto-round",
    "modelopt_mixed": "modelopt",
    **dict.fromkeys(("deepseek_v4_fp8", "fbgemm_fp8"), "fp8"),
    # These ask for 8 bits at load, which `fp8` gives on every backend.
    **dict.fromkeys(("fp8_per_block", "fp8_per_channel", "fp8_per_tensor"), "fp8"),
    **dict.fromkeys(("experts_int8", "int8_per_channel_weight_only"), "fp8"),
}


def optional(given: object) -> object:
    return None if given == "None" else given


def count(given: object) -> object:
    """A small letter multiplies by a power of 1000, and a capital by one of 1024."""
    if not isinstance(given, str) or given.strip().lstrip("-").isdecimal():
        return given
    if not (match := _COUNT.fullmatch(given.strip())):
        raise _invalid("must be a whole number, or one such as 4k (4000) or 4K (4096)")
    number, suffix = match.groups()
    base = 1000 if suffix.islower() else 1024
    return int(Decimal(number) * base ** (1 + "kmgt".index(suffix.lower())))


def context_length(given: object) -> object:
    """`auto` is the default here: a pool that is too small only limits a sequence's length."""
    return None if str(given).strip().lower() in ("-1", "auto", "none") else count(given)


def whole_blocks(num_tokens: int | None) -> int | None:
    """Hits are exact to the token at any size, so a larger block changes no answer."""
    return num_tokens and -(-num_tokens // _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE


def names(given: object) -> object:
    """Text is one name, whatever it holds, unless it is a JSON list."""
    if isinstance(given, str):
        try:
            listed = json.loads(given)
        except ValueError:
            listed = None
        return listed if isinstance(listed, list) else [given]
    return [] if given is None else given


def json_object(given: object) -> object:
    if isinstance(given, str):
        try:
            given = json.loads(given.removeprefix("\ufeff"))
        except ValueError as error:
            raise _invalid(f"must be a JSON object, and is not JSON ({error})") from None
    if given is not None and not isinstance(given, Mapping):
        raise _invalid('must be a JSON object, such as {"key": 1}')
    try:  # so that a worker holds just what its engine is sent
        return json.loads(json.dumps(dict(given or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise _invalid(f"must hold only what JSON can ({error})") from None


def media_limits(given: object) -> object:
    """Before vLLM took JSON here, it took `image=4,video=0`."""
    if isinstance(given, str) and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", given):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", given)}
    return given


def weight_type(given: object) -> object:
    name = str(given).removeprefix("torch.")  # the offline API may be given a `torch.dtype`
    return _WEIGHT_TYPES.get(name, name)


def cache_type(given: object) -> object:
    if (name := _CACHE_TYPES.get(str(given), given)) not in get_args(CacheType):
        raise _invalid(f"must be one of {', '.join(get_args(CacheType))}; fp8 is the smallest")
    return name


def quantization(given: object) -> object:
    if (name := str(given).lower()) == "none":
        return None
    if (name := _QUANTIZATIONS.get(name, name)) not in get_args(Quantization):
        raise _invalid(
            "names no format that is served; give int4 or fp8 to round a 16-bit checkpoint, or "
            "leave it out for one in FP8, AWQ, GPTQ, compressed-tensors, MXFP4, NVFP4 or GGUF"
        )
    return name


def _invalid(reason: str) -> PydanticCustomError:
    """Whoever reads the settings puts the flag or variable before it, and the value after."""
    return PydanticCustomError("spelling", "{reason}", {"reason": reason})
