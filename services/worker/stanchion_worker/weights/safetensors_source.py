"""The tensors of a safetensors checkpoint, sharded or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.json_files import read_as
from stanchion_worker.weights.source import Entry, Source


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def open_safetensors(folder: Path) -> Source:
    entries = {}
    for path in _shards(folder):
        with _opened(path) as shard:
            for name in shard.keys():  # noqa: SIM118 (not a dict)
                header, load = shard.get_slice(name), partial(_load, path, name)
                entries[name] = Entry(header.get_dtype(), tuple(header.get_shape()), load)
    return Source(folder, entries)


def _load(path: Path, name: str) -> Any:
    """Each tensor has a mapping of its own, so its pages leave memory once it has been packed."""
    with _opened(path) as shard:
        return shard.get_tensor(name)


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if not single.exists() and not index.exists():  # msmodelslim names them after the scheme
        index = next(folder.glob("quant_model_weight*.safetensors.index.json"), index)
        if not index.exists():
            single = next(folder.glob("quant_model_weight*.safetensors"), single)
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(
            f"{folder} holds neither {single.name} nor {index.name}; "
            "use a checkpoint saved as safetensors"
        )
    names = read_as(index, _Index).weight_map.values()
    return [folder / name for name in sorted(set(names))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
