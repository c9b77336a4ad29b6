"""The tensors of a safetensors checkpoint, sharded or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from stanchion_shared.errors import StartupError
from stanchion_worker.runner import WeightType

_FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Entry(msgspec.Struct):
    path: Path
    type: str
    shape: tuple[int, ...]


class Checkpoint:
    """Each tensor has a mapping of its own, so its pages leave memory once it has been packed."""

    def __init__(self, folder: Path, dtype: WeightType = "auto") -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        for path in _shards(folder):
            with _opened(path) as shard:
                for name in shard.keys():  # noqa: SIM118 (not a dict)
                    header = shard.get_slice(name)
                    self._entries[name] = _Entry(
                        path, header.get_dtype(), tuple(header.get_shape())
                    )
        self.dtype: torch.dtype = self._stored_type() if dtype == "auto" else getattr(torch, dtype)

    def matrix(
        self,
        name: str,
        num_rows: int,
        num_columns: int,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> torch.Tensor:
        """The sizes are the whole matrix's. Only the given rows and columns are read."""
        whole = self._read(name, (num_rows, num_columns))
        return whole[_slice(rows), _slice(columns)].to(self.dtype).contiguous()

    def vector(self, name: str, size: int, part: range | None = None) -> torch.Tensor:
        return self._read(name, (size,))[_slice(part)].to(torch.float32, copy=True)

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        entry = self._entries.get(name)
        if entry is None:
            raise StartupError(f"{self._folder} lacks the tensor {name}; download the model again")
        if entry.type not in _FLOAT_TYPES:
            raise StartupError(
                f"{name} is stored as {entry.type}; use a bfloat16, float16 or float32 checkpoint"
            )
        if entry.shape != shape:
            raise StartupError(
                f"{name} has shape {list(entry.shape)} where config.json implies {list(shape)}; "
                "take both from the same model"
            )
        with _opened(entry.path) as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        return tensor

    def _stored_type(self) -> torch.dtype:
        """That of the matrices; where they differ, the one type that holds them all exactly."""
        types = {entry.type for entry in self._entries.values() if len(entry.shape) == 2}
        return _FLOAT_TYPES.get(types.pop(), torch.float32) if len(types) == 1 else torch.float32


def _slice(part: range | None) -> slice:
    return slice(None) if part is None else slice(part.start, part.stop)


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(
            f"{folder} holds neither {single.name} nor {index.name}; "
            "use a checkpoint saved as safetensors"
        )
    try:
        names = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {index} ({error}); download the model again") from error
    return [folder / name for name in sorted(set(names))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
