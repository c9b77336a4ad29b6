"""What llama.cpp's own tools wrote, and a way to change those files."""

import json
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from stanchion_worker.checkpoint.gguf.config import config_of
from stanchion_worker.checkpoint.gguf.header import read_header, write_index
from tests.worker.weights.gguf_fixtures.sample import FAMILIES, POSITIONS, VOCAB_SIZE

BLOCKS = Path(__file__).with_name("blocks.gguf")


@dataclass
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, tuple[np.ndarray, Type]]  # quantised ones as bytes

    @classmethod
    def read(cls, path):
        tensors = {x.name: (np.array(x.data), x.tensor_type) for x in gguf.GGUFReader(path).tensors}
        return cls(read_header(path).metadata, tensors)

    def set(self, key, value):
        """Of the architecture's own keys. `None` removes it."""
        self.metadata[f"{self.metadata['general.architecture']}.{key}"] = value
        return self

    def put(self, name, values):
        self.tensors[name] = np.ascontiguousarray(values, np.float32), Type.F32
        return self

    def take(self, name):
        return gguf.dequantize(*self.tensors.pop(name))

    def quantised(self, *types):
        """Matrices take the types in turn. As in llama-quantize, routers and norms stay."""
        tensors = dict(self.tensors)
        for index, (name, (values, _)) in enumerate(self.tensors.items()):
            is_matrix = values.ndim > 1 and name.endswith(".weight") and values.shape[-1] % 32 == 0
            if is_matrix and not any(part in name for part in ("norm", "gate_inp")):
                kind = types[index % len(types)]
                tensors[name] = gguf.quantize(values, kind), kind
        return GgufFile(self.metadata, tensors)

    def dequantised(self):
        tensors = {name: (gguf.dequantize(*each), Type.F32) for name, each in self.tensors.items()}
        return GgufFile(self.metadata, tensors)

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"])
        for key, value in self.metadata.items():
            if value is not None and key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (values, kind) in self.tensors.items():
            writer.add_tensor(name, values, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def folder(self, folder):
        folder.mkdir(exist_ok=True)
        return derive(self.write(folder / "model.gguf"))


def derive(path):
    """Makes the file's folder into that of a model without a tokenizer."""
    header = read_header(path)
    write_index(header, path.parent)
    path.with_name("config.json").write_text(json.dumps(config_of(header)))
    return path.parent


def family_names():
    return [name.removesuffix(".gguf") for name in _families() if name.endswith(".gguf")]


def converted(name, folder):
    (path := folder / f"{name}.gguf").write_bytes(_families()[path.name])
    return path


def original_logprobs(name):
    data = bytearray(_families()[f"{name}.logprobs"])
    return torch.frombuffer(data, dtype=torch.float32).view(len(POSITIONS), VOCAB_SIZE)


@cache
def _families():
    with tarfile.open(FAMILIES) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}
