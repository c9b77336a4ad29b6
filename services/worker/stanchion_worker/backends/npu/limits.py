"""What torch-npu's products accept on Atlas A2 and A3."""

import torch

MAX_WIDTH = 65_535  # of a product's inputs, and of its outputs
OUTPUTS_AT_ONCE = 32_768  # an output layer has more than one product takes


class LimitError(ValueError):
    """These weights have to stay with the portable operation. It says what would be needed."""


def require(is_met: bool, wanted: str, given: object) -> None:
    if not is_met:
        raise LimitError(f"{wanted}, got {given}".replace("torch.", ""))


def require_16_bits(dtype: torch.dtype) -> None:
    require(dtype.itemsize == 2, "--dtype float16 or bfloat16", dtype)


def bias_type(dtype: torch.dtype) -> torch.dtype:
    """Of a product whose inputs have this type."""
    return dtype if dtype == torch.float16 else torch.float32
