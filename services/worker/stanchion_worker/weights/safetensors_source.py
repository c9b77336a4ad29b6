"""The tensors of a safetensors checkpoint, sharded or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.json_files import read_as
from stanchion_worker.weights.source import TYPES, Entry, Source

_SCHEME_STEMS = ("quant_model_weight*", "gptq_model-*")  # msmodelslim's names, and AutoGPTQ's


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Place(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # from the end of the header


def open_safetensors(folder: Path) -> Source:
    entries = {}
    for path in _shards(folder):
        with _reading(path), safe_open(path, framework="pt") as shard, path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(size))
            for name in shard.keys():  # noqa: SIM118 (not a dict)
                place = msgspec.convert(header[name], _Place)
                load = partial(_load, path, 8 + size, place)
                entries[name] = Entry(place.dtype, place.shape, load)
    return Source(folder, entries)


def _load(path: Path, first_byte: int, place: _Place) -> torch.Tensor:
    """Each tensor has a mapping of its own, so its pages leave memory once it has been packed.

    The library checks a file, but it would parse the header anew for each mapping, and that of a
    model with experts lists tens of thousands of tensors.
    """
    dtype, (start, stop) = TYPES[place.dtype], (first_byte + x for x in place.data_offsets)
    with _reading(path):
        data = torch.from_file(str(path), shared=False, size=stop, dtype=torch.uint8)[start:]
    return (data.clone() if start % dtype.itemsize else data).view(dtype).view(place.shape)


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    for stem in _SCHEME_STEMS:
        if not single.exists() and not index.exists():
            index = next(folder.glob(f"{stem}.safetensors.index.json"), index)
            if not index.exists():
                single = next(folder.glob(f"{stem}.safetensors"), single)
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
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(f"cannot read {path} ({error}); download the model again") from error
