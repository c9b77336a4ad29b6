"""The frequencies of rotary position embedding, in each way of scaling them."""

import math

import msgspec
import torch

from stanchion_shared.errors import StartupError


class RopeParameters(msgspec.Struct, frozen=True):
    """`rope_parameters` in config.json, or `rope_scaling` in one written before transformers 5."""

    rope_type: str | None = None
    type: str | None = None  # an older name of `rope_type`
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # `Decoder.completed` fills these in.
    original_max_position_embeddings: int = 0
    max_position_embeddings: int = 0
    served_length: int = 0
    # YaRN's
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    llama_4_scaling_beta: float | None = None  # Mistral 3's
    mrope_section: tuple[int, int, int] | None = None  # Qwen's: the pairs of each axis of an image
    # Long rope's: what each pair's frequency is divided by
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    # Where the layer types differ, these are given in place of all the above.
    full_attention: "RopeParameters | None" = None
    sliding_attention: "RopeParameters | None" = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    @property
    def stretch(self) -> float:
        if self.factor is None and self.kind == "longrope":
            return self.max_position_embeddings / self.original_max_position_embeddings
        return self.factor or 1.0

    @property
    def is_long(self) -> bool:
        """Long rope was trained to change factors as a sequence grows, which would spoil its cache.

        So one set serves all sequences: the long one, unless none can pass the original length.
        """
        return self.served_length > self.original_max_position_embeddings

    @property
    def gain(self) -> float:
        """What the rotated part of a score is multiplied by: the square of each side's factor."""
        if self.kind not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor**2
        if self.kind == "longrope":
            return 1 + math.log(max(self.stretch, 1), self.original_max_position_embeddings)
        if self.mscale and self.mscale_all_dim:
            return self._sharpening(self.mscale) / self._sharpening(self.mscale_all_dim)
        return self._sharpening(1)

    @property
    def latent_gain(self) -> float:
        """What DeepSeek multiplies a whole score by, besides."""
        return 1.0 if self.kind == "default" else self._sharpening(self.mscale_all_dim or 0)

    def _sharpening(self, strength: float) -> float:
        return (1 + 0.1 * strength * math.log(max(self.stretch, 1))) ** 2


NO_ROPE = RopeParameters(partial_rotary_factor=0)


def rope_frequencies(rope: RopeParameters, head_size: int) -> tuple[float, ...]:
    theta, share = rope.rope_theta or 10_000.0, rope.partial_rotary_factor
    size = head_size if share is None else int(head_size * share)
    if size % 2 or not 0 <= size <= head_size:
        raise StartupError(
            f"partial_rotary_factor {share} would rotate {size} of a head's {head_size} "
            "dimensions; it must give an even number of them"
        )
    # In float32, as in training: at position 100,000 the last bit of a frequency shows.
    spanned = head_size if rope.kind == "proportional" else size
    periods = theta ** (torch.arange(0, spanned, 2, dtype=torch.float32) / spanned)
    frequencies = 1.0 / periods
    match rope.kind:
        case "default":
            pass
        case "linear":
            frequencies /= rope.stretch
        case "llama3":
            turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
            band = rope.high_freq_factor - rope.low_freq_factor
            unscaled = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
            frequencies = (1 - unscaled) * frequencies / rope.stretch + unscaled * frequencies
        case "yarn":
            unscaled = 1 - _yarn_ramp(rope, theta, size)
            frequencies = (1 - unscaled) * frequencies / rope.stretch + unscaled * frequencies
        case "longrope":
            frequencies = 1.0 / (periods * _pair_factors(rope, len(periods)))
        case "proportional":  # the pairs are those of the whole head, and the slow ones stand still
            frequencies /= rope.stretch
            frequencies[size // 2 :] = 0
        case other:
            raise StartupError(
                f"rope type {other!r} is not supported; use a model with default, linear, "
                "llama3, yarn, longrope or proportional rope"
            )
    return tuple(frequencies.tolist())


def interleaved_axes(section: tuple[int, int, int], num_pairs: int) -> tuple[int, ...]:
    """Time, height and width take the pairs in turn, and time also all that the others leave."""
    return tuple(pair % 3 if pair // 3 < section[pair % 3] else 0 for pair in range(num_pairs))


def _pair_factors(rope: RopeParameters, num_pairs: int) -> torch.Tensor:
    name = "long_factor" if rope.is_long else "short_factor"
    if len(factors := getattr(rope, name)) != num_pairs or not all(x > 0 for x in factors):
        raise StartupError(
            f"config.json's {name} has {len(factors)} values; it needs a positive one for each of "
            f"{num_pairs} rotated pairs"
        )
    return torch.tensor(factors)


def _yarn_ramp(rope: RopeParameters, theta: float, head_size: int) -> torch.Tensor:
    """0 for the pairs that turn often within the original context, up to 1 for the slow ones."""

    def pair_that_turns(times: float) -> float:
        wavelength = rope.original_max_position_embeddings / times
        return head_size / 2 * math.log(wavelength / (2 * math.pi), theta)

    first, last = pair_that_turns(rope.beta_fast or 32), pair_that_turns(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return ((torch.arange(head_size // 2) - first) / (last - first or 0.001)).clamp(0, 1)
