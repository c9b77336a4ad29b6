"""The settings of NVIDIA's ModelOpt, whose FP8 and NVFP4 need nothing but their tensors."""

from functools import partial
from typing import Any

import msgspec

from stanchion_worker.weights.reader import Open, refuse
from stanchion_worker.weights.schemes.small_floats import DEEPSEEK_BLOCK, MX_BLOCK, SmallFloatReader

# The others also scale the inputs channel by channel, or add a term of low rank.
_ALGORITHMS = (
    None,  # only the cache is quantised
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
)


class _Settings(msgspec.Struct):
    quant_algo: str | None = None
    quantized_layers: "dict[str, _Settings]" = {}
    quantization: "_Settings | None" = None  # holds all of them, in hf_quant_config.json


def modelopt(fields: dict[str, Any]) -> Open:
    outer = msgspec.convert(fields, _Settings)
    for settings in filter(None, (outer, outer.quantization)):
        for each in (settings, *settings.quantized_layers.values()):
            if (each.quant_algo and each.quant_algo.upper()) not in _ALGORITHMS:
                refuse(f"ModelOpt's {each.quant_algo}")
    return partial(SmallFloatReader, blocks=[DEEPSEEK_BLOCK, MX_BLOCK])
