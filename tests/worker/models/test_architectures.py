"""Each architecture computes what transformers does, and on cpu always the same bits."""

import pytest
import torch
from torch.nn import functional

from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.startup import INSTRUCTION_SET_VARIABLE
from stanchion_worker.models.dry_run import DryRun
from stanchion_worker.models.loading import read_spec
from stanchion_worker.plan import Chunk, StepPlan, Window
from stanchion_worker.runner import RunnerOptions
from tests.architectures import YARN, reference_logprobs, tiny_model, with_config, write_model
from tests.worker.backends.stepping import (
    FLOAT32,
    assert_any_batching_gives,
    load,
    logits_after_reuse,
    logits_of,
    random_tokens,
)

TOKENS = random_tokens(600)
FASTEST, *SLOWER = _kernels.instruction_sets()
MAIN = {
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {}),
    "mistral-wide-window": ("mistral", {"sliding_window": 300}),
    "qwen3-moe": ("qwen3_moe", {}),
    "deepseek": ("deepseek_v3", {}),
}
VARIANTS = {
    "qwen3-yarn-tied": ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen2-all-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0},
    ),
    "qwen2-some-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
    ),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen3-moe-unnormalised": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": []}),
    "deepseek-plain-queries": (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "n_shared_experts": 2,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
        },
    ),
}


def spec_of(folder):
    return read_spec(RunnerOptions(folder=folder))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_model(tmp_path_factory.mktemp(name), model_type, **overrides)
        for name, (model_type, overrides) in (MAIN | VARIANTS).items()
    }


@pytest.mark.parametrize("name", MAIN | VARIANTS)
def test_every_logprob_matches_transformers_cold_and_cached(folders, name, caplog):
    expected = reference_logprobs(folders[name], TOKENS)
    for backend in ("cpu", "portable"):
        runner = load(backend, folders[name], **FLOAT32)
        cold = logits_of(runner, TOKENS, chunk_size=177).log_softmax(1)
        cached = logits_after_reuse(runner, TOKENS, 421).log_softmax(1)
        assert (cold - expected).abs().max() < 2e-4
        assert (cached - expected[421:]).abs().max() < 2e-4
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("name", ["mistral", "deepseek"])
def test_portable_attention_holds_few_scores_and_one_copy_of_the_keys(folders, name, monkeypatch):
    runner, attend = load("portable", folders[name]), functional.scaled_dot_product_attention
    expected, sizes = logits_of(runner, TOKENS[:100]), []

    def measured(queries, keys, values, **options):
        sizes.append((queries[..., 0].numel() * keys.shape[2], keys.shape[1]))
        return attend(queries, keys, values, **options)

    monkeypatch.setattr("stanchion_worker.backends.portable.attention._MAX_SCORES", 9000)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", measured)
    torch.testing.assert_close(logits_of(runner, TOKENS[:100]), expected, atol=1e-4, rtol=0)
    num_scores, num_key_heads = map(max, zip(*sizes, strict=True))
    assert num_scores <= 9000
    assert num_key_heads == spec_of(folders[name]).layers[0].num_kv_heads


def test_yarn_without_an_original_length_stretches_the_stated_one(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10_000.0}
    folder = write_model(tmp_path, "qwen3", max_position_embeddings=64)
    runner = load("portable", with_config(folder, rope_parameters=rope))
    assert runner.traits.context_length == 256
    actual = logits_of(runner, TOKENS[:100]).log_softmax(1)
    assert (actual - reference_logprobs(folder, TOKENS[:100])).abs().max() < 2e-4


def test_rope_scaling_added_beside_rope_parameters_keeps_their_theta(tmp_path):
    theta = {"rope_theta": 1e6}
    folder = write_model(tmp_path, "qwen3", rope_parameters=YARN | theta)
    expected = spec_of(folder).layers
    with_config(folder, rope_parameters={"rope_type": "default"} | theta, rope_scaling=YARN)
    assert spec_of(folder).layers == expected


def test_latents_in_int16_are_closer_than_those_in_float16(tmp_path):
    # Without experts, where the least rounding can tip a choice between two of them.
    folder, tokens = write_model(tmp_path, "deepseek_v3", first_k_dense_replace=3), TOKENS[:300]
    expected = reference_logprobs(folder, tokens)
    runners = (load("cpu", folder, dtype="float32", kv_cache_dtype=x) for x in ("auto", "float16"))
    int16, float16 = ((logits_of(x, tokens).log_softmax(1) - expected).abs().max() for x in runners)
    assert int16 < float16 / 2
    assert float16 < 0.02


@pytest.mark.parametrize(
    ("name", "instruction_set"),
    [(name, FASTEST) for name in MAIN]
    + [(name, other) for name in ("mistral", "deepseek") for other in SLOWER],
)
def test_batch_chunks_threads_and_cache_change_no_bit(
    folders, name, instruction_set, monkeypatch, caplog
):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
    prompts = [TOKENS, random_tokens(40, seed=1), random_tokens(9, seed=2)]
    alone = load("cpu", folders[name])
    expected = [logits_of(alone, prompt) for prompt in prompts]
    runner = load("cpu", folders[name], num_threads=3, block_size=32)
    assert_any_batching_gives(runner, prompts, expected, seed=0)
    logits_of(runner, TOKENS)
    for num_cached in (581, 599):
        assert torch.equal(logits_after_reuse(runner, TOKENS, num_cached), expected[0][num_cached:])
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_the_cache_holds_one_latent_for_each_token_and_layer(folders, backend):
    latent_bytes = 3 * (48 + 16) * 4
    runner = load(
        backend, folders["deepseek"], kv_cache_dtype="float32", kv_cache_bytes=1600 * latent_bytes
    )
    assert runner.traits.num_blocks * runner.traits.block_size == 1600


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_nan_in_the_routing_spoils_only_its_own_sequence(tmp_path, backend):
    model = tiny_model("deepseek_v3")
    model.state_dict()["model.embed_tokens.weight"][514] = torch.nan
    model.save_pretrained(tmp_path)
    runner = load(backend, tmp_path)
    expected = logits_of(runner, TOKENS[:7])
    chunks = [Chunk(0, 3, [1]), Chunk(0, 7, [2])]
    runner.forward(StepPlan([514, 5, 6, *TOKENS[:7]], chunks, [], list(range(10))))
    assert runner.logits[:3].isnan().all()
    torch.testing.assert_close(runner.logits[3:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "deepseek", "deepseek-plain-queries"])
def test_weights_are_counted_as_transformers_has_them(folders, name):
    model_type, overrides = (MAIN | VARIANTS)[name]
    matrices = [x for x in tiny_model(model_type, **overrides).parameters() if x.ndim > 1]
    assert sum(spec_of(folders[name]).num_weights.values()) == sum(x.numel() for x in matrices)


def test_a_linear_layer_carries_the_name_of_its_module(folders):
    names = []

    class Naming(DryRun):
        def linear(self, *parts):
            names.extend(part.name for part in parts)

        swiglu = linear

    spec_of(folders["qwen3"]).build(Naming())
    modules = tiny_model("qwen3").named_modules()
    assert sorted(names) == sorted(name for name, x in modules if isinstance(x, torch.nn.Linear))


def test_a_mistral_that_alternates_its_window_is_not_given_it_in_every_layer(tmp_path):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    folder = with_config(write_model(tmp_path, "mistral"), layer_types=kinds)
    assert [layer.window for layer in spec_of(folder).layers] == [None, Window(70), None]
    within = read_spec(RunnerOptions(folder=folder, max_model_len=70))
    assert {layer.window for layer in within.layers} == {None}
