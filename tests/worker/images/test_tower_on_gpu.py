"""Towers on an accelerator, with pixels that need no Pillow."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from stanchion_worker.backends import builtin
from stanchion_worker.images import tower as tower_module
from stanchion_worker.images.tower import Tower
from stanchion_worker.images.vision_families import vision_family
from stanchion_worker.runner import RunnerOptions
from tests.architectures import write_model
from tests.worker.models.families import tiny_dense
from tests.worker.models.proof import stand_in_for

PIXELS = {  # their shapes, as the processors give them
    "gemma3-tower": (2, 3, 28, 28),
    "ministral3-tower": (1, 3, 84, 56),
    "qwen3-vl": (24, 1536),
    "idefics3": (1, 2, 3, 32, 32),
}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}


def write(folder, name):
    if name != "idefics3":
        return tiny_dense.write(folder, name)
    return write_model(folder, "llama", wrapper={"model_type": name, "vision_config": _SIGLIP})


def rows_of(folder, name, backend, **options):
    tensors = {
        "pixels": np.random.default_rng(0).integers(256, size=PIXELS[name], dtype=np.uint8),
        "levels": np.linspace([-1] * 3, 1, 256, axis=1, dtype=np.float32).copy(),
        "shape": np.array([[1, 4, 6]]),
    }
    family = vision_family(json.loads((folder / "config.json").read_text()))
    tower = Tower(family, backend, RunnerOptions(folder=folder, **options))
    return tower.encode(safetensors.numpy.save(tensors), None, lambda: None)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", PIXELS)
def test_a_tower_on_a_gpu_is_close_to_the_portable_one(tmp_path, name):
    expected = rows_of(write(tmp_path, name), name, "portable", device="cpu")
    actual = rows_of(tmp_path, name, "auto", device="cuda")
    assert np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize("name", PIXELS)
def test_so_is_one_on_a_stand_in(tmp_path, monkeypatch, name, device):
    expected = rows_of(write(tmp_path, name), name, "portable", device="cpu")
    choose = getattr(builtin, f"choose_{device}")
    monkeypatch.setattr(tower_module, "choose_backend", lambda _, x: choose(x, torch.device("cpu")))
    with stand_in_for(device):
        actual = rows_of(tmp_path, name, "auto", dtype="float32")
    assert np.abs(actual - expected).max() < 0.01 * np.abs(expected).max()
