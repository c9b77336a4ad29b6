"""Reads the weights of modules as floats. The reader of a quantised scheme is a subclass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.source import Source
from stanchion_worker.weights.weight import ALL, Floats, Weight


@dataclass(frozen=True)
class WeightReader:
    NAMES: ClassVar[tuple[str, ...]] = ()  # for `--quantization`, beside the checkpoint's own

    source: Source
    dtype: torch.dtype  # of the matrices that are floats

    @property
    def arithmetic(self) -> tuple[str, ...]:
        """What it does to the values that neither the files nor `dtype` tell of."""
        return ()

    def weight(self, module: str, shape: tuple[int, int]) -> Weight:
        name = f"{module}.weight"
        if (stored := self.source.matrix(module)) not in (None, name):
            raise StartupError(
                f"{self.source.path} has {stored}, which config.json does not account for; give it "
                "the quantization_config that was published with these weights"
            )
        return Floats(self.source.read(name, shape), self.dtype)

    def floats(
        self, module: str, shape: tuple[int, int], dtype: torch.dtype | None = None
    ) -> Tensor:
        """A matrix that no backend keeps in its scheme, such as a router. It may map the file.

        By default it has a type that holds a quantised one's values exactly.
        """
        weight = replace(self, dtype=dtype or self.dtype).weight(module, shape)
        if dtype is None and isinstance(weight, Floats):
            dtype = weight.rounded_to or weight.values.dtype
        return weight.dequantised(dtype or torch.float32)

    def bias(
        self, module: str, shape: tuple[int, int], rows: slice | Tensor, is_expected: bool
    ) -> Tensor | None:
        return self.vector(f"{module}.bias", shape[0], rows) if is_expected else None

    def norm_module(self, module: str) -> str:
        """Where a norm's tensors are, since a scheme may keep its own copy of them."""
        return module

    def vector(self, name: str, size: int, part: slice | Tensor = ALL) -> Tensor:
        return self.tensor(name, (size,))[part]

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.source.read(name, shape).to(torch.float32, copy=True)


Open = Callable[[Source, torch.dtype], WeightReader]  # what a scheme makes of its settings


def refuse(scheme: str) -> NoReturn:
    raise StartupError(
        f"checkpoints quantised with {scheme} are not supported; use one in FP8, AWQ, GPTQ or "
        "GGUF, or the 16-bit one, with --quantization int4 if memory is short"
    )
