"""Rotary position embedding: its frequencies, and the table that backends rotate by."""

import math
from collections.abc import Sequence

import msgspec
import torch

from stanchion_shared.errors import StartupError


class RopeParameters(msgspec.Struct, frozen=True):
    """`rope_parameters` in config.json, or `rope_scaling` in one written before transformers 5."""

    rope_type: str | None = None
    type: str | None = None  # an older name of `rope_type`
    rope_theta: float | None = None
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


def rope_frequencies(rope: RopeParameters, theta: float, head_size: int) -> tuple[float, ...]:
    # In float32, as in training: at position 100,000 the last bit of a frequency shows.
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    match rope.rope_type or rope.type or "default":
        case "default":
            pass
        case "linear":
            frequencies /= rope.factor
        case "llama3":
            turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
            band = rope.high_freq_factor - rope.low_freq_factor
            unscaled = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
            frequencies = (1 - unscaled) * frequencies / rope.factor + unscaled * frequencies
        case other:
            raise StartupError(
                f"rope type {other!r} is not supported; use a model with default, linear or "
                "llama3 rope"
            )
    return tuple(frequencies.tolist())


def rope_table(frequencies: Sequence[float], positions: torch.Tensor) -> torch.Tensor:
    """[positions, head_size]: cosines, then sines."""
    angles = torch.outer(positions.float(), torch.tensor(frequencies, device=positions.device))
    return torch.cat([angles.cos(), angles.sin()], dim=1)
