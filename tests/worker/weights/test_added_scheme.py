"""A scheme that no family or backend has heard of runs by being dequantised."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_worker.weights import registry
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.weight import ALL, Weight
from tests.architectures import write_model
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(50)


@dataclass(frozen=True)
class Palette(Weight):
    """Each weight is one of sixteen values."""

    indices: torch.Tensor
    palette: torch.Tensor

    @property
    def shape(self):
        return self.indices.shape

    def part(self, rows, columns=ALL):
        return Palette(self.indices[rows, columns], self.palette)

    def dequantised(self, dtype):
        return self.palette[self.indices.long()].to(dtype)


class PaletteReader(WeightReader):
    def weight(self, module, shape):
        indices = self.source.read(f"{module}.indices", shape, ["U8"])
        return Palette(indices, self.vector(f"{module}.palette", 16))


@pytest.fixture(params=["qwen2", "deepseek_v3"])
def folders(request, tmp_path, monkeypatch):
    """A checkpoint with every matrix in the scheme, and one with the same values as floats."""
    monkeypatch.setitem(registry.SCHEMES, "palette", lambda settings: PaletteReader)
    twin = write_model(tmp_path / "twin", request.param, tie_word_embeddings=True)
    folder = shutil.copytree(twin, tmp_path / "palette")
    floats = {name: x.float() for name, x in load_file(twin / "model.safetensors").items()}
    packed = {name: x for name, x in floats.items() if x.ndim == 1}
    for name in floats.keys() - packed.keys():
        module, palette = (
            name.removesuffix(".weight"),
            torch.linspace(-2, 2, 16) * floats[name].std(),
        )
        indices = (floats[name][..., None] - palette).abs().argmin(2)
        packed |= {f"{module}.indices": indices.byte(), f"{module}.palette": palette}
        floats[name] = palette[indices]
    save_file(floats, twin / "model.safetensors")
    save_file(packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "palette"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, twin


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_it_gives_the_bits_of_its_float_twin_on_one_rank_or_two(folders, backend):
    assert torch.equal(*(logits_of(load(backend, each), TOKENS) for each in folders))
    assert torch.equal(*(logits_of(ThreadedGroup(backend, each, 2), TOKENS) for each in folders))
