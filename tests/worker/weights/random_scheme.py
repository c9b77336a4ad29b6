"""Gives each matrix of a checkpoint random codes, in a format that its name picks."""

import json
import zlib

import torch

from stanchion_worker.weights import registry
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.weight import Floats
from tests.worker.weights.random_codes import FORMATS, random_quantised


class RandomReader(WeightReader):
    def weight(self, module, shape):
        seed = zlib.crc32(module.encode())
        name = list(FORMATS)[seed % len(FORMATS)]
        return random_quantised(name, *shape, seed, size=0.5 * shape[1] ** -0.5)


class TwinReader(RandomReader):
    """The same weights as floats."""

    def weight(self, module, shape):
        return Floats(super().weight(module, shape).dequantised(torch.float32))


def with_random_codes(folder, monkeypatch, reader=RandomReader):
    monkeypatch.setitem(registry.SCHEMES, "random", lambda settings: reader)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "random"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
