"""Each family's vision tower on a GPU, against the same on the CPU in float32."""

import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from stanchion_worker.images.preprocessor import Preprocessor
from stanchion_worker.images.tower import Tower
from stanchion_worker.images.vision_families import vision_family
from stanchion_worker.runner import RunnerOptions
from tests.pictures import FAMILIES, picture, write_vlm
from tests.worker.backends.accelerators.npu_parts import relative_error
from tests.worker.backends.accelerators.scenarios import IS_INTERPRETED


@pytest.fixture(autouse=True)
def _without_the_hub(tmp_path_factory, monkeypatch):
    folder, alphabet = tmp_path_factory.mktemp("bytes"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: index for index, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    monkeypatch.setattr("tests.pictures.smollm2_folder", lambda: folder)


@pytest.mark.skipif(IS_INTERPRETED, reason="a tower takes the stand-in for a CPU")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_towers_rows_are_close(gpu, tmp_path, caplog, name):
    folder = write_vlm(tmp_path, name)
    family = vision_family(json.loads((folder / "config.json").read_text()))
    prepared = Preprocessor(folder, {}).prepare(picture(3, (100, 80))).tensors

    def rows_on(backend, device, dtype):
        tower = Tower(family, backend, RunnerOptions(folder=folder, device=device, dtype=dtype))
        return torch.from_numpy(tower.encode(prepared, None, lambda: None))

    expected = rows_on("portable", "cpu", "float32")
    assert relative_error(rows_on("auto", gpu.type, "float16"), expected) < 0.01
    assert relative_error(rows_on("auto", gpu.type, "bfloat16"), expected) < 0.05
    assert "self-check" not in caplog.text
