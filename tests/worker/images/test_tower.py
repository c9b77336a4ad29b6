"""One tower on its own: its weights, adapters and pauses."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stanchion_shared.errors import RequestError
from stanchion_worker.checkpoint.text_part import is_of_tower
from stanchion_worker.images import pacing
from stanchion_worker.images.preprocessor import Preprocessor
from stanchion_worker.images.tower import Tower
from stanchion_worker.images.vision_families import vision_family
from stanchion_worker.runner import RunnerOptions
from tests.architectures import with_config, with_tensors
from tests.pictures import picture, write_vlm
from tests.worker.images.seeing import reference_inputs, reference_model
from tests.worker.weights.quantisers import FORMATS

PICTURE = picture(3, (100, 80))
ADAPTED = "model.visual.blocks.1.mlp.linear_fc1", "model.visual.merger.linear_fc2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"), "qwen3-vl")


@pytest.fixture(scope="module")
def prepared(folder):
    return Preprocessor(folder, {}).prepare(PICTURE).tensors


def tower_of(folder, **options):
    family = vision_family(json.loads((folder / "config.json").read_text()))
    return Tower(family, "cpu", RunnerOptions(folder=folder, **options))


def rows_of(tower, prepared, updates=None):
    return tower.encode(prepared, updates and SimpleNamespace(tower_updates=updates), lambda: None)


def updates_for(model):
    rng, updates = np.random.default_rng(0), {}
    for name in ADAPTED:
        num_outputs, num_inputs = model.get_submodule(name).weight.shape
        shapes = (4, num_inputs), (num_outputs, 4)
        updates[name] = tuple(rng.standard_normal(x, np.float32) / 5 for x in shapes)
    return updates


@torch.no_grad()
def test_an_adapter_gives_what_its_merged_weights_do_and_leaves_nothing_behind(folder, prepared):
    tower, model = tower_of(folder, dtype="float32"), reference_model(folder)
    plain, updates = rows_of(tower, prepared), updates_for(model)
    for name, (down, up) in updates.items():
        model.get_submodule(name).weight += torch.from_numpy(up @ down)
    features = model.model.get_image_features(**reference_inputs(folder, [PICTURE], {}))
    expected = torch.cat([x[0] for x in (features.pooler_output, *features.deepstack_features)], 1)
    assert np.abs(rows_of(tower, prepared, updates) - expected.numpy()).max() < 1e-4
    assert np.abs(plain - expected.numpy()).max() > 0.1
    assert np.array_equal(rows_of(tower, prepared), plain)


@pytest.mark.parametrize("name", ["model.visual.blocks.9.attn.qkv", *ADAPTED[:1]])
def test_an_adapter_that_fits_no_layer_is_refused(folder, prepared, name):
    update = np.zeros((4, 32), np.float32), np.zeros((7, 4), np.float32)
    with pytest.raises(RequestError, match=f"changes {name}") as refusal:
        rows_of(tower_of(folder), prepared, {name: update})
    assert refusal.value.problem.status == 400


def test_neither_threads_nor_pauses_nor_an_abandoned_image_change_a_bit(
    folder, prepared, monkeypatch
):
    updates = updates_for(reference_model(folder))
    adapter = SimpleNamespace(tower_updates=updates)
    expected = rows_of(tower_of(folder), prepared, updates)
    monkeypatch.setattr(pacing, "_PER_THREAD", 1)
    monkeypatch.setattr(pacing, "_LARGE_TENSOR", 5000)
    tower, pauses = tower_of(folder, num_threads=2), []
    assert np.array_equal(tower.encode(prepared, adapter, lambda: pauses.append(1)), expected)
    assert len(pauses) > 3 * 4 * 3  # blocks, their products, and pieces of 64 patches

    for count in range(0, len(pauses), len(pauses) // 12):
        with pytest.raises(IndexError):
            tower.encode(prepared, None, pauses[:count].pop)
    assert np.array_equal(rows_of(tower, prepared, updates), expected)


@pytest.mark.parametrize("scheme", ["fp8-channel", "int8"])
def test_a_quantised_tower_gives_what_its_values_do(folder, prepared, tmp_path, scheme):
    def converted(tensors, is_twin):
        for key in [key for key, x in tensors.items() if is_of_tower(key) and x.ndim == 2]:
            if "pos_embed" not in key:
                own, values = FORMATS[scheme].quantise(tensors.pop(key).float())
                own = {"weight": values} if is_twin else own
                tensors |= {key.removesuffix("weight") + end: x for end, x in own.items()}
        return tensors

    packed = with_tensors(shutil.copytree(folder, tmp_path / "a"), lambda x: converted(x, False))
    twin = with_tensors(shutil.copytree(folder, tmp_path / "b"), lambda x: converted(x, True))
    with_config(packed, quantization_config=FORMATS[scheme].settings)
    ours, theirs = (rows_of(tower_of(x, dtype="float32"), prepared) for x in (packed, twin))
    assert np.abs(ours - theirs).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["vision_tower.vision_model.", "model.vision_tower."])
def test_gemma_s_tower_loads_under_each_of_its_published_names(tmp_path, prefix):
    def renamed(name):
        _, found, rest = name.partition("vision_tower.")
        return prefix + rest.removeprefix("vision_model.") if found else name

    prepared = Preprocessor(write_vlm(tmp_path, "gemma3"), {}).prepare(PICTURE).tensors
    expected = rows_of(tower_of(tmp_path), prepared)
    with_tensors(tmp_path, lambda tensors: {renamed(key): x for key, x in tensors.items()})
    assert np.array_equal(rows_of(tower_of(tmp_path), prepared), expected)
