"""The settings of auto-round's own export, whose tensors are GPTQ's or AWQ's."""

from functools import partial
from typing import Any

import msgspec

from stanchion_worker.weights.reader import Open, refuse
from stanchion_worker.weights.schemes.awq import AWQ_BITS, AwqReader
from stanchion_worker.weights.schemes.gptq import GptqReader, Rounding, checked
from stanchion_worker.weights.schemes.stored_matrix import INT_CODES

# By `packing_format`: the reader, and whether zero points are stored lowered by one.
_PACKINGS = {
    "auto_round": (GptqReader, False),
    "auto_round:gptqmodel": (GptqReader, False),
    "auto_round:auto_gptq": (GptqReader, True),
    "auto_round:auto_awq": (AwqReader, False),
}


class _Settings(Rounding):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str | None = None
    backend: str | None = None  # its earlier name
    extra_config: dict[str, Rounding] | None = None


def auto_round(fields: dict[str, Any]) -> Open:
    settings = msgspec.convert(fields, _Settings)
    packing = settings.packing_format or settings.backend or "auto_round:auto_gptq"
    if packing not in _PACKINGS or settings.data_type != "int":
        refuse(f"auto-round's {settings.data_type} in the format {packing}")
    reader, are_zeros_lowered = _PACKINGS[packing]
    roundings = [settings, *(settings.extra_config or {}).values()]
    return partial(
        reader,
        roundings=checked(packing, roundings, AWQ_BITS if reader is AwqReader else INT_CODES),
        is_symmetric=settings.sym,
        are_zeros_lowered=are_zeros_lowered,
    )
