"""A copy in the hub's cache is completed before it is used, and a complete one needs no hub."""

import json

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint import model_files
from tests.worker.checkpoint.fake_hub import MODEL, fake_hub

SHARDS = ["model-1.safetensors", "model-2.safetensors"]
NEEDED = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b"{}",
    **{name: save({name: np.ones(4)}) for name in SHARDS},
}
DECISIVE = {
    "model.safetensors.index.json": json.dumps({"weight_map": {s: s for s in SHARDS}}).encode(),
    "generation_config.json": b'{"temperature": 0.5}',
    "special_tokens_map.json": b'{"eos_token": "."}',
    "chat_template.jinja": b"{{ messages }}",
    "chat_template.json": b'{"chat_template": "{{ images }}"}',
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "quantize_config.json": b'{"bits": 4}',
    "hf_quant_config.json": b'{"quantization": {}}',
    "modules.json": b"[]",
    "sentence_bert_config.json": b'{"do_lower_case": true}',
}
WANTED = NEEDED | DECISIVE | {"1_Pooling/config.json": b'{"mode": "cls"}', "vocab.json": b"[0]"}
PUBLISHED = WANTED | {"consolidated.safetensors": save({"w": np.ones(8)}), "onnx/a.json": b"0"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with fake_hub(tmp_path / "cache", monkeypatch) as server:
        server.publish(PUBLISHED)
        yield server


def cache_with_list(names):
    huggingface_hub.snapshot_download(MODEL, allow_patterns=list(names))


def cache_without_list(names):
    """File by file, as transformers does."""
    for name in names:
        huggingface_hub.hf_hub_download(MODEL, name)


def located_files():
    folder = model_files.locate(MODEL, None)
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("cache", [cache_with_list, cache_without_list])
def test_a_partial_copy_is_completed_from_its_own_commit_and_then_needs_no_hub(hub, cache):
    cache(NEEDED)
    hub.publish(dict.fromkeys(PUBLISHED, b'{"newer": true}'))
    assert located_files() == WANTED
    hub.requests.clear()
    assert located_files() == WANTED
    assert not hub.requests


@pytest.mark.parametrize("name", DECISIVE)
def test_without_the_hub_a_copy_that_would_answer_otherwise_is_refused(hub, name):
    cache_with_list(WANTED.keys() - {name})
    hub.is_down = True
    with pytest.raises(StartupError, match=f"lacks {name}, and cannot be completed: .*network"):
        model_files.locate(MODEL, None)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_without_the_hub_or_a_list_a_copy_must_have_the_usual_files(hub, name):
    cache_without_list(WANTED.keys() - {name})
    hub.is_down = True
    with pytest.raises(StartupError, match=f"lacks {name}, .*give its folder"):
        model_files.locate(MODEL, None)


@pytest.mark.parametrize("cache", [cache_with_list, cache_without_list])
def test_without_the_hub_a_copy_with_all_that_matters_starts(hub, cache):
    cache(NEEDED | DECISIVE)
    hub.is_down = True
    assert located_files() == NEEDED | DECISIVE


@pytest.mark.parametrize("cache", [cache_with_list, cache_without_list])
@pytest.mark.parametrize("num_shards", [0, 1])
def test_an_interrupted_download_goes_on_once_the_hub_is_back(hub, cache, num_shards):
    cache(WANTED.keys() - SHARDS[num_shards:])
    hub.is_down = True
    with pytest.raises(StartupError, match=f"Cannot get the model {MODEL}: .*network"):
        model_files.locate(MODEL, None)
    hub.is_down = False
    hub.requests.clear()
    assert located_files() == WANTED
    sent = [each for each in hub.requests if each.startswith(f"GET /{MODEL}/resolve")]
    assert sorted(each.rpartition("/")[2] for each in sent) == SHARDS[num_shards:]


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_word_list_is_fetched_only_in_place_of_a_tokenizer(hub, has_tokenizer):
    files = {name: x for name, x in NEEDED.items() if has_tokenizer or name != "tokenizer.json"}
    hub.publish(files | {"vocab.txt": b"[UNK]"})
    assert ("vocab.txt" in located_files()) != has_tokenizer


def test_a_download_and_a_clone_have_one_id(hub, tmp_path):
    for name, data in PUBLISHED.items():
        (path := tmp_path / "clone" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    downloaded = model_files.identify_weights(model_files.locate(MODEL, None))
    assert model_files.identify_weights(tmp_path / "clone") == downloaded
