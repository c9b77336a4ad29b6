"""Each accelerator's way through windows, latents, experts, W8A8 and transformers' own models."""

import pytest
import torch

from stanchion_worker.backends.builtin import choose_cuda, choose_npu
from tests.architectures import YARN, write_model
from tests.quantised import write_msmodelslim
from tests.worker.backends.accelerators import scenarios, torch_npu_stand_in
from tests.worker.backends.stepping import load, logits_after_reuse, logits_of, random_tokens
from tests.worker.models import layered_family

OPTIONS = {"dtype": "float16", "kv_cache_bytes": 2**22, "max_step_tokens": 32}
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = random_tokens(50)


def errors_against_portable(runner, folder):
    """The largest in each position's logits, cold and then from a cached prefix."""
    expected = logits_of(load("portable", folder, kv_cache_bytes=2**22), TOKENS)
    actual = logits_of(runner, TOKENS, chunk_size=32), logits_after_reuse(runner, TOKENS, 49)
    return (torch.cat(actual).cpu() - torch.cat([expected, expected[49:]])).abs().amax(1)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("mistral", {"sliding_window": 20, "num_key_value_heads": 1, "rope_parameters": YARN}),
        ("gpt2", {}),
        ("olmo3", {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
@pytest.mark.slow
def test_tritons_attention_serves_a_window_and_the_transformers_fallback(
    gpu, tmp_path, model_type, overrides
):
    folder = write_model(tmp_path, model_type, **SMALL | overrides)
    runner = scenarios.load_on(choose_cuda, gpu, folder, enforce_eager=True, **OPTIONS)
    assert "by torch" not in runner.traits.arithmetic
    assert errors_against_portable(runner, folder).max() < 0.03


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("qwen3", {"rope_parameters": YARN}),
        ("mistral", {"sliding_window": 20}),
        ("olmo3", {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_ascends_attention_serves_a_window_and_the_transformers_fallback(
    npu, tmp_path, caplog, model_type, overrides
):
    folder = write_model(tmp_path, model_type, head_dim=64, **SMALL | overrides)
    runner = scenarios.load_on(choose_npu, npu, folder, **OPTIONS)
    assert not caplog.messages
    assert "by torch" not in runner.traits.arithmetic
    assert errors_against_portable(runner, folder).max() < 0.03


@pytest.mark.parametrize("kind", [pytest.param("gpu", marks=pytest.mark.slow), "npu"])
def test_deepseek_in_w8a8_runs_on_the_devices_own_product(request, tmp_path, caplog, kind):
    source = write_model(tmp_path / "float", "deepseek_v3", num_hidden_layers=2)
    folder = write_msmodelslim(source, tmp_path / "int8")
    choose = choose_cuda if kind == "gpu" else choose_npu
    runner = scenarios.load_on(choose, request.getfixturevalue(kind), folder, **OPTIONS)
    assert not caplog.messages
    torch_npu_stand_in.calls.clear()
    # Activations in float16 round to other integers now and then. Other weights would give 4.
    assert errors_against_portable(runner, folder).median() < 0.2
    assert bool(torch_npu_stand_in.calls["npu_quant_matmul"]) == (kind == "npu")


@pytest.mark.parametrize(
    ("kind", "window"), [pytest.param("gpu", 20, marks=pytest.mark.slow), ("npu", 0), ("npu", 20)]
)
def test_layers_that_differ_get_the_devices_attention_in_one_pool(
    request, tmp_path, monkeypatch, caplog, kind, window
):
    layered_family.install(monkeypatch)
    size = {"size": 128} if kind == "npu" else {}
    local = layered_family.LOCAL | size | {"heads": 1, "kv_heads": 1, "window": window}
    folder = layered_family.write(tmp_path, [local, layered_family.GLOBAL | size], num_layers=2)
    choose, device = choose_cuda if kind == "gpu" else choose_npu, request.getfixturevalue(kind)
    runner = scenarios.load_on(choose, device, folder, enforce_eager=True, **OPTIONS)
    assert not caplog.messages
    assert "by torch" not in runner.traits.arithmetic
    assert errors_against_portable(runner, folder).max() < 0.03
