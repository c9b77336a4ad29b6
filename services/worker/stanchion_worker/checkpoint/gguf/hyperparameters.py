"""Checked access to the metadata of a GGUF model's own architecture."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import msgspec
import numpy as np

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.header import Header

_Count = Annotated[int, msgspec.Meta(ge=0)]
_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16}


@dataclass(frozen=True)
class Hyperparameters:
    """Keys are given without the architecture's prefix. One without a default must be there."""

    header: Header
    architecture: str

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None) -> int:
        """A list has one for each layer, with 0 where it does not apply. The rest must agree."""
        value = self._checked(key, _Count | list[_Count], default)
        counts = set(value[: self.num_layers] if isinstance(value, list) else [value]) - {0}
        if len(counts) > 1:
            self.refuse(f"gives its layers different values of {self.architecture}.{key}")
        return int(max(counts, default=0))

    def size(self, key: str, default: int | None = None) -> int:
        return self.count(key, default) or self.reject(key, "it must be positive")

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that the stored float32 stands for, as config.json had it."""
        if not math.isfinite(value := self._checked(key, float, default)):
            self.reject(key, "it must be finite")
        return float(str(np.float32(value)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, bool | int, default))

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        value = self._checked(key, _Count | list[_Count | bool], default)
        if not isinstance(value, list):
            return [value] * self.num_layers
        if len(value) < self.num_layers:
            self.reject(key, f"it must list {self.num_layers} layers")
        return value[: self.num_layers]

    @property
    def num_layers(self) -> int:
        """Without those that predict further tokens."""
        total = self._checked("block_count", _Count, None)
        count: int = total - self._checked("nextn_predict_layers", _Count, 0)
        if not 0 < count <= len(self.header.tensors):
            self.reject("block_count", "the file does not hold such a model")
        return count

    @property
    def head_size(self) -> int:
        usual = self.size("embedding_length") // self.size("attention.head_count")
        return self.size("attention.key_length", usual)

    def has(self, pattern: str) -> bool:
        """Whether any layer has a tensor of this name."""
        return any(map(re.compile(rf"blk\.\d+\.({pattern})").fullmatch, self.header.tensors))

    def layers_with(self, name: str) -> list[bool]:
        return [f"blk.{index}.{name}" in self.header.tensors for index in range(self.num_layers)]

    def vector(self, name: str, size: int) -> list[float] | None:
        if (info := self.header.tensors.get(name)) is None:
            return None
        if info.type.name not in _FLOAT_TYPES or info.shape != (size,):
            raise StartupError(
                f"The tensor {name} of {info.path} is {info.type.name} of shape {list(info.shape)} "
                f"where the file's metadata implies {size} floats; convert the model again"
            )
        values = np.fromfile(info.path, _FLOAT_TYPES[info.type.name], size, offset=info.offset)
        return list(map(float, values))

    def miss(self, tensor: str) -> NoReturn:
        raise StartupError(
            f"{self.header.path} lacks the tensor {tensor}; download or convert the model again"
        )

    def refuse(self, what: str) -> NoReturn:
        raise StartupError(
            f"{self.header.path} {what}, which is not supported in a GGUF file; serve the model's "
            "safetensors"
        )

    def reject(self, key: str, reason: str) -> NoReturn:
        value, name = self.get(key), f"{self.architecture}.{key}"
        problem = f"lacks {name}" if value is None else f"gives {name} as {value!r}, but {reason}"
        raise StartupError(f"{self.header.path} {problem}; download or convert the model again")

    def _checked(self, key: str, kind: Any, default: Any) -> Any:
        try:
            return msgspec.convert(self.get(key, default), kind)
        except msgspec.ValidationError as error:
            self.reject(key, f"that is not valid ({error})")
