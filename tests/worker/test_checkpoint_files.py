import json
import shutil

import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker import checkpoint
from tests.harness.servers import MODEL


@pytest.fixture
def folder(tmp_path):
    for path in checkpoint.locate(MODEL, None).glob("*.json"):
        shutil.copy(path, tmp_path)
    write_weights(tmp_path, b"\1" * 64)
    return tmp_path


def write_weights(folder, data):
    header = json.dumps({"w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)


def test_defaults_and_end_tokens_come_from_the_generation_config(folder):
    config = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9, "eos_token_id": [0, 2]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    defaults = {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert checkpoint.read_generation_defaults(folder) == defaults
    assert checkpoint.read_assets(folder, 49152, None).eos_token_ids == (0, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_reads_the_same_however_it_was_saved(folder, encoding):
    (folder / "mine.jinja").write_bytes("{{ a }}\r\né".encode(encoding))
    assets = checkpoint.read_assets(folder, 49152, str(folder / "mine.jinja"))
    assert assets.chat_templates == {"default": "{{ a }}\né"}


def test_other_weights_have_another_id(folder):
    before = checkpoint.identify_weights(folder)
    write_weights(folder, b"\1" * 63 + b"\2")
    assert checkpoint.identify_weights(folder) != before


def test_a_missing_shard_is_named(folder):
    index = {"weight_map": {"w": "model-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match=r"has no model-00002\.safetensors"):
        checkpoint.locate(str(folder), None)


def test_broken_json_is_named(folder):
    (folder / "generation_config.json").write_text("{")
    with pytest.raises(StartupError, match=r"generation_config\.json is not valid JSON"):
        checkpoint.read_generation_defaults(folder)
