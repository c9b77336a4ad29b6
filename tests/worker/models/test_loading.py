"""What is found out about a quantised model before its weights are read."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_shared.errors import StartupError
from stanchion_shared.process import machine
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.reader import WeightReader
from tests.checkpoints import write_llama, write_qwen2
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.ranks.threaded_group import ThreadedGroup
from tests.worker.weights.random_codes import random_quantised
from tests.worker.weights.random_scheme import TwinReader, with_random_codes

TABLE = 515 * 96  # weights


def spec_of(folder, **options):
    return read_spec(RunnerOptions(folder=folder, **options))


class UnreadableReader(WeightReader):
    def weight(self, module, shape):
        if not module.endswith("_proj"):
            return super().weight(module, shape)
        return Quantised.whole(shape, lambda _: pytest.fail(f"{module} was read"), 4.5)


def test_packed_weights_count_by_their_bits_and_are_not_read(tmp_path, monkeypatch):
    floats = spec_of(write_llama(tmp_path))
    spec = spec_of(with_random_codes(tmp_path, monkeypatch, UnreadableReader))
    assert spec.operations - floats.operations == {"quantised_linear"}
    in_layers = floats.multiplications_per_token
    for size in (2, 4):
        assert floats.weight_bytes(size) == (in_layers + 2 * TABLE) * size
        assert spec.weight_bytes(size) == in_layers * 4.5 / 8 + 2 * TABLE * size
    assert floats.weight_bytes(1.5) == (in_layers + TABLE) * 1.5 + TABLE * 2


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_what_does_not_fit_is_refused_with_a_remedy_that_applies(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 100_000)
    with pytest.raises(StartupError, match=r"quantised checkpoint or --quantization .*int4"):
        load(backend, write_llama(tmp_path))
    with pytest.raises(StartupError, match=r"the weights need .* with fewer bits a weight$"):
        load(backend, with_random_codes(tmp_path, monkeypatch, UnreadableReader))


@pytest.mark.parametrize("matrix", ["weight", "qweight", "weight_packed"])
@pytest.mark.parametrize("is_a_copy", [True, False])
def test_a_quantised_output_layer_is_tied_only_if_it_is_the_table(
    tmp_path, monkeypatch, matrix, is_a_copy
):
    class Reader(UnreadableReader):
        def weight(self, module, shape):
            if module.endswith("_proj"):
                return super().weight(module, shape)
            return random_quantised("Q6_K", *shape, seed=int(module == "lm_head" and not is_a_copy))

    path = write_qwen2(tmp_path) / "model.safetensors"
    save_file(load_file(path) | {f"lm_head.{matrix}": torch.zeros(1, dtype=torch.uint8)}, path)
    spec = spec_of(with_random_codes(tmp_path, monkeypatch, Reader))
    assert ("tied_embedding" in spec.operations) == is_a_copy


def test_int4_runs_on_the_portable_backend_and_shows_in_the_arithmetic(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32}
    path = write_qwen2(tmp_path, **sizes) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    spec = spec_of(tmp_path, quantization="int4")
    assert spec.operations >= {"tied_embedding", "quantised_linear"}
    assert spec.weight_bytes(2) < 0.4 * spec_of(tmp_path).weight_bytes(2)
    assert "int4" in load("portable", tmp_path, quantization="int4").traits.arithmetic


@pytest.mark.parametrize("write", [write_llama, write_qwen2])
def test_a_model_of_mixed_formats_equals_its_float_twin_on_portable(tmp_path, monkeypatch, write):
    folder, tokens = with_random_codes(write(tmp_path), monkeypatch), random_tokens(40)
    runners = load("portable", folder), ThreadedGroup("portable", folder, 2)
    twin = load("portable", with_random_codes(folder, monkeypatch, TwinReader))
    for runner in runners:
        torch.testing.assert_close(logits_of(runner, tokens), logits_of(twin, tokens))
