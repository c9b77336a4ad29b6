"""Starts the published command lines, and asks each server for an answer.

Only what belongs to its author's machine is replaced: the model, by a tiny one of the same kind,
paths and addresses. Every other word stays, the number of ranks too.
"""

import re
import shlex

import httpx
import pytest

from tests.adapters import write_adapter
from tests.architectures import write_model
from tests.checkpoints import smollm2_folder
from tests.harness.servers import wait_until
from tests.harness.stack import Stack
from tests.pooling_checkpoints import without_output_layer
from tests.stanchion.arguments.parsing import PUBLISHED, served
from tests.worker.models.tiny_mtp import write_foreseeing_mtp
from tests.worker.weights.quantisers import write_quantised

pytestmark = pytest.mark.slow

SIZES = {  # for up to eight ranks
    "with_tokenizer": True,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 16,
    "max_position_embeddings": 262_144,
}
TAKEN = {index: line["command"] for index, line in enumerate(PUBLISHED) if "refusal" not in line}


def stand_in(model, folder):
    if model.loads_mtp:
        heads = {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
        return write_foreseeing_mtp(folder, "qwen3.5", **SIZES | heads)
    write_model(folder, "qwen3", tie_word_embeddings=True, **SIZES)
    if model.quantization not in (None, "fp8"):  # which rounds a 16-bit checkpoint
        return write_quantised(folder, model.quantization, only="_proj")[0]
    return without_output_layer(folder) if "Embedding" in model.model else folder


@pytest.mark.parametrize("command", TAKEN.values(), ids=map(str, TAKEN))
def test_it_starts_and_answers(command, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("line"))
    (folder / "config.yaml").write_text("port: 6379\nuvicorn-log-level: info")
    settings, [model] = served(command.removeprefix("vllm serve"))
    words = shlex.split(command)[1:]
    words[words.index(model.model)] = tiny = stand_in(model, folder / "model")
    for module in model.lora_modules:
        write_adapter(tiny, folder / module.name)
        words[words.index(f"{module.name}={module.path}")] = f"{module.name}={module.name}"
    local = {
        "tokenizer": smollm2_folder(),
        "chat_template": "{{ messages[0].content }}",
        "download_dir": folder,
        "uds": folder / "socket",
    }
    with Stack(folder) as stack:
        words += ["--host", "127.0.0.1", "--port", stack.port]
        words += [f"--{name}={value}" for name, value in local.items() if getattr(settings, name)]
        process = stack.start(*words)
        wait_until(lambda: "curl" in process.log or process.popen.poll(), "the banner", 250)
        assert process.popen.poll() is None, process.log
        url, body = re.search(r"curl.* (http\S+) .* -d '(.*)'", process.log).groups()
        transport = httpx.HTTPTransport(uds=settings.uds and str(local["uds"]))
        with httpx.Client(transport=transport, headers={"x-api-key": "KEY"}, timeout=100) as http:
            response = http.post(url, content=body)
        assert response.json()["usage"]["prompt_tokens"] > 0
