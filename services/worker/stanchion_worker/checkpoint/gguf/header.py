"""What a GGUF model says of itself: its metadata, and where each tensor lies."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.parts import INDEX, OLD_MAGICS, all_parts, stamps

_VOCABULARY_KEYS = {
    "tokenizer.ggml.tokens",
    "tokenizer.ggml.token_type",
    "tokenizer.ggml.scores",
    "tokenizer.ggml.merges",
    "tokenizer.ggml.precompiled_charsmap",
    "tokenizer.huggingface.json",
}
_AGAIN = "download it again"


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, as in torch
    offset: int  # from the start of the file
    num_bytes: int


@dataclass(frozen=True)
class Header:
    path: Path  # of the first part, which holds the metadata
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(first_part: Path) -> Header:
    """Reads every part of a split file, and checks that each tensor's bytes are there."""
    paths = all_parts(first_part)
    parts = [_read_part(path) for path in paths]
    tensors: dict[str, TensorInfo] = {}
    for number, part in enumerate(parts):
        _check_place(part, number, len(parts))
        if repeated := tensors.keys() & part.tensors.keys():
            raise StartupError(f"{part.path} repeats the tensor {min(repeated)}; {_AGAIN}")
        tensors |= part.tensors
    expected = parts[0].metadata.get("split.tensors.count", len(tensors))
    if expected != len(tensors):
        raise StartupError(
            f"The parts of {paths[0]} hold {len(tensors)} tensors and not {expected}; "
            "download all of them from one revision"
        )
    return Header(paths[0], parts[0].metadata, tensors)


def write_index(header: Header, folder: Path) -> None:
    index = {
        "path": str(header.path),
        "stamps": stamps(header.path),
        "metadata": {k: v for k, v in header.metadata.items() if k not in _VOCABULARY_KEYS},
        "tensors": {
            name: [str(info.path), info.type.value, info.shape, info.offset, info.num_bytes]
            for name, info in header.tensors.items()
        },
    }
    (folder / INDEX).write_text(json.dumps(index))


def folder_header(folder: Path) -> Header:
    """Of a derived folder, without the vocabulary. Its paths are those of the user's files."""
    index = json.loads((folder / INDEX).read_bytes())
    tensors = {
        name: TensorInfo(Path(path), gguf.GGMLQuantizationType(kind), tuple(shape), offset, size)
        for name, (path, kind, shape, offset, size) in index["tensors"].items()
    }
    return Header(Path(index["path"]), index["metadata"], tensors)


def _check_place(part: Header, number: int, count: int) -> None:
    # Merging the parts leaves a count of 0.
    stated = (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1)
    if stated != (number, count):
        name = f"NAME-{stated[0] + 1:05}-of-{stated[1]:05}.gguf"
        raise StartupError(
            f"{part.path} is part {stated[0] + 1} of {stated[1]}; name it {name}, "
            "and keep all parts in one folder"
        )


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(64))
        reader = _Reader(path)
        metadata = {
            key: field.contents()
            for key, field in reader.fields.items()
            if not key.startswith("GGUF.")
        }
    except FileNotFoundError:
        raise StartupError(f"{path} is missing; put all the model's parts in one folder") from None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except (EOFError, struct.error):
        raise StartupError(f"{path} ends inside its header; {_AGAIN}") from None
    except (ValueError, KeyError, OverflowError, RecursionError) as error:
        raise StartupError(f"{path} has a damaged header ({error}); {_AGAIN}") from None
    return Header(path, metadata, reader.infos)


def _check_start(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        if len(start) < 8:
            raise EOFError
        version = int.from_bytes(start[4:8], "little")
        if version in gguf.READER_SUPPORTED_VERSIONS:
            return
        if int.from_bytes(start[4:8], "big") in gguf.READER_SUPPORTED_VERSIONS:
            problem = "is big-endian; convert it with gguf-convert-endian, or get the usual file"
        else:
            problem = f"is of GGUF version {version}; get a file of version 2 or 3"
    elif not start:
        problem = f"is empty; {_AGAIN}"
    elif start.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer and not the model; run `git lfs pull`"
    elif start.lstrip().startswith(b"<"):
        problem = "is a web page and not the model; download the link with /resolve/, not /blob/"
    elif start.startswith(OLD_MAGICS):
        problem = "is in the GGML format that came before GGUF; get a GGUF file of the model"
    else:
        problem = f"is not a GGUF file, as it starts with {start[:4]!r}; {_AGAIN}"
    raise StartupError(f"{path} {problem}")


class _Reader(gguf.GGUFReader):
    """The package's reader, made to notice the file's end and to read an array at once.

    As it is, it makes two mapped arrays of each token and each merge, which takes many seconds
    and hundreds of megabytes.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.infos: dict[str, TensorInfo] = {}
        super().__init__(path)

    def _get(
        self, offset: int, dtype: npt.DTypeLike, count: int = 1, override_order: Any = None
    ) -> npt.NDArray[Any]:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[npt.NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        start = orig_offs + 12
        if item_type == gguf.GGUFValueType.STRING:
            items, end = self._get_strings(start, count)
        elif scalar := self.gguf_scalar_to_np.get(item_type):
            items = self._get(start, scalar, count)
            end = start + items.nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY]

    def _get_strings(self, offset: int, count: int) -> tuple[npt.NDArray[np.object_], int]:
        data, strings = self.data.data, []
        for _ in range(count):
            start = offset + 8
            offset = start + struct.unpack_from("<Q", data, offset)[0]
            if offset > len(data):
                raise EOFError
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return np.array(strings, dtype=object), offset

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dims, raw_type, offset = field.parts
            if field.name in self.infos:
                raise ValueError(f"it lists {field.name} twice")
            shape = tuple(reversed(dims.tolist()))
            start = int(start_offs) + int(offset[0])
            self.infos[field.name] = self._describe(field.name, int(raw_type[0]), shape, start)

    def _describe(self, name: str, raw_type: int, shape: tuple[int, ...], start: int) -> TensorInfo:
        if raw_type not in gguf.GGML_QUANT_SIZES:
            raise StartupError(
                f"The tensor {name} of {self._path} has the unknown type {raw_type}; "
                "use another of the model's files, such as Q4_K_M"
            )
        kind = gguf.GGMLQuantizationType(raw_type)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape and shape[-1] % block_size:
            raise ValueError(f"{name} has rows of {shape[-1]}, {kind.name} blocks of {block_size}")
        num_bytes = math.prod(shape) // block_size * block_bytes
        if start + num_bytes > len(self.data):
            raise StartupError(
                f"{self._path} is truncated: it has {len(self.data):,} bytes, and the tensor "
                f"{name} ends at byte {start + num_bytes:,}; {_AGAIN}"
            )
        return TensorInfo(self._path, kind, shape, start, num_bytes)
