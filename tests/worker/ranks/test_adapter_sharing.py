"""Adapters on ranks that are processes, and that are sent all they need."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import write_adapter
from tests.checkpoints import write_llama
from tests.harness.stack import Stack
from tests.worker.adapters.adapted import POOL, Adapted
from tests.worker.backends.stepping import load
from tests.worker.ranks.answers import PROMPT, logprobs_from

KEY = {"Authorization": "Bearer admin"}


@pytest.mark.parametrize(
    "flag",
    ["--pipeline-parallel-size", pytest.param("--tensor-parallel-size", marks=pytest.mark.slow)],
)
def test_a_group_computes_an_adapter_and_outlives_a_bad_one(tmp_path, flag):
    model = write_llama(tmp_path / "model", with_tokenizer=True)
    good = write_adapter(model, tmp_path / "good", rank=200)  # it travels in several pieces
    expected = logprobs_from(Adapted(load("cpu", model, max_loras=1, **POOL), good))
    # Of two stages only the second knows this module's shape.
    path = write_adapter(model, tmp_path / "bad") / "adapter_model.safetensors"
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    save_file(load_file(path) | {name: torch.ones(7, 8)}, path)

    with Stack(tmp_path, model=str(model)) as stack:
        stack.serve(
            flag,
            2,
            "--threads",
            1,
            "--kv-cache-memory",
            "8MiB",
            "--enable-lora",
            "--admin-key",
            "admin",
        )
        engines = stack.engine_pids()

        def load_adapter(name):
            body = {"lora_name": name, "lora_path": str(tmp_path / name)}
            return stack.http.post("/v1/load_lora_adapter", json=body, headers=KEY)

        refusal = load_adapter("bad")
        assert refusal.status_code == 400
        assert "layers.1.mlp.up_proj to be [7, 96]" in refusal.text
        assert load_adapter("good").is_success
        shutil.rmtree(good)
        body = {"model": "good", "prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
        [choice] = stack.http.post("/v1/completions", json=body, headers=KEY).json()["choices"]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=0.005)
        assert stack.engine_pids() == engines
