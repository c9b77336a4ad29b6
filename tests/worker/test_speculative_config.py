import json

import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.settings import WorkerSettings


def read(given):
    return WorkerSettings(model="target", speculative_config=given).speculative_config


@pytest.mark.parametrize(
    ("given", "method", "model"),
    [
        ({"model": "small", "num_speculative_tokens": 5}, "draft_model", "small"),
        ({"model": "small", "method": "draft_model", "revision": None}, "draft_model", "small"),
        ({"model": "small", "draft_tensor_parallel_size": 1}, "draft_model", "small"),
        ({"method": "ngram", "prompt_lookup_max": 4}, "ngram", None),
        ({"model": "[ngram]"}, "ngram", None),
        ({"method": "mtp"}, "mtp", None),
        ({"method": "deepseek_mtp", "num_speculative_tokens": 1}, "mtp", None),
    ],
)
def test_vllms_json_is_read_alike_everywhere(given, method, model, monkeypatch):
    config = read(given)
    assert (config.method, config.model) == (method, model)
    assert read(json.dumps(given)) == config
    monkeypatch.setenv("STANCHION_SPECULATIVE_CONFIG", json.dumps(given))
    settings = WorkerSettings(model="target")
    assert settings.speculative_config == config
    assert WorkerSettings.model_validate_json(settings.for_child()).speculative_config == config


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("small", "is not JSON"),
        ("[1]", "must be a JSON object"),
        ({}, 'needs a draft "model"'),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "eagle3", "model": "head"}, "'draft_model', 'ngram' or 'mtp', got 'eagle3'"),
        ({"method": "mtp", "model": "small"}, "takes no model for the method mtp"),
        ({"method": "mtp", "model": "ngram"}, "takes no model for the method mtp"),
        ({"model": "small", "parallel_drafting": True}, "cannot set parallel_drafting; it can"),
        ({"model": "small", "num_speculative_tokens": 0}, "num_speculative_tokens: .* got 0"),
        ({"model": "small", "num_speculative_tokens": True}, "integer, got True"),
        ({"model": "small", "draft_tensor_parallel_size": 2}, "should be 1, got 2"),
        ({"model": "small", "quantization": "int3"}, "quantization: .*'int4'.* got 'int3'"),
        ({"model": "small", "prompt_lookup_min": 2}, "is for the method ngram"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}, "at most"),
    ],
)
def test_what_cannot_be_honoured_is_refused(given, problem):
    with pytest.raises(StartupError, match=f"--speculative-config.*{problem}"):
        read(given)
