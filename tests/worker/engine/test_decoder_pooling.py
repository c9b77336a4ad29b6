"""Decoders that embed and classify, on a real backend and with the cache."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import PoolingSpec, SequenceSpec
from stanchion_worker.backends.builtin import choose_cuda, choose_npu
from stanchion_worker.boot import pooling
from stanchion_worker.decoder_pooler import DecoderPooler
from stanchion_worker.runner import StepTooLargeError
from tests.architectures import reference_logprobs, with_config, write_model
from tests.pooling_checkpoints import with_score_head, without_output_layer, write_word_tokenizer
from tests.worker.backends.stepping import random_tokens
from tests.worker.models import proof
from tests.worker.models.families import tiny_dense, tiny_experts, tiny_hybrids
from tests.worker.pooling_rig import PoolingRig, specs_of

TOKENS = random_tokens(150)
SHARED = 71
PROMPTS = [TOKENS, *(TOKENS[:SHARED] + [3 + n] * n for n in (1, 9, 40)), TOKENS[-1:]]
EMBED = {"convert": "embed"}
WRITERS = {
    "qwen3": lambda folder: write_model(folder, "qwen3"),
    "gemma3": lambda folder: tiny_dense.write(folder, "gemma3"),
    "qwen3.5": lambda folder: tiny_hybrids.write_hybrid(folder, "qwen3.5"),
}
OTHER_WRITERS = {
    **{name: (tiny_dense.write, name) for name in tiny_dense.MODELS},
    **{name: (tiny_experts.write_variant, name) for name in tiny_experts.VARIANTS},
    **{name: (tiny_hybrids.write_hybrid, name) for name in tiny_hybrids.FAMILIES},
}


@pytest.fixture(scope="module", params=WRITERS)
def folder(request, tmp_path_factory):
    return write_word_tokenizer(WRITERS[request.param](tmp_path_factory.mktemp("decoder")))


@pytest.fixture
def qwen(tmp_path):
    return write_word_tokenizer(write_model(tmp_path, "qwen3"))


@torch.inference_mode()
def reference(kind, folder, prompts=PROMPTS):
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return [model(torch.tensor([prompt]), use_cache=False)[0][0] for prompt in prompts]


def score_by(*words, **more):
    return {"hf_overrides": {"classifier_from_token": list(words), **more}}


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_an_embedding_is_the_last_hidden_state_cold_and_cached(folder, backend):
    expected = torch.stack([rows[-1] for rows in reference(transformers.AutoModel, folder)])
    rig = PoolingRig(folder, backend=backend, dtype="float32", max_num_batched_tokens=48, **EMBED)
    for _ in range(2):
        vectors, num_cached = rig.pool(specs_of(PROMPTS))
        np.testing.assert_allclose(vectors, expected, atol=1e-4)
    assert num_cached == [len(prompt) - 1 for prompt in PROMPTS]


def test_a_vector_has_the_same_bits_however_it_was_computed(folder):
    cold = PoolingRig(folder, enable_prefix_caching=False, kv_cache_dtype="auto", **EMBED)
    alone = [cold.pool(specs_of([prompt])) for prompt in PROMPTS]
    assert all(num_cached == [0] for _, num_cached in alone)
    rig = PoolingRig(folder, max_num_batched_tokens=19, threads=2, kv_cache_dtype="auto", **EMBED)
    for order in (1, -1):
        vectors, _ = rig.pool(specs_of(PROMPTS[::order]))
        assert np.array_equal(vectors[::order], np.concatenate([each for each, _ in alone]))


def test_documents_that_arrive_together_compute_their_query_once(folder, monkeypatch):
    forward, step_sizes = DecoderPooler.forward, []

    def counted(self, plan):
        step_sizes.append(len(plan.token_ids))
        forward(self, plan)

    monkeypatch.setattr(DecoderPooler, "forward", counted)
    prompts = [TOKENS[:SHARED] + [3 + n] * 10 for n in range(12)]
    rig = PoolingRig(folder, **EMBED)
    assert rig.pool(specs_of(prompts))[1] == [0] + [SHARED] * 11
    assert sum(step_sizes) == SHARED + 10 * 12
    assert rig.report.added_hashes


def test_prefixes_are_not_shared_between_salts(qwen):
    rig = PoolingRig(qwen, **EMBED)
    hits = [rig.pool(specs_of([TOKENS], cache_salt=salt))[1] for salt in "aba"]
    assert hits == [[0], [0], [len(TOKENS) - 1]]


def test_a_pool_with_room_for_one_serves_them_in_turn(qwen):
    prompts = [[3 + n, *TOKENS] for n in range(4)]
    rig = PoolingRig(qwen, kv_cache_memory=2**18, **EMBED)
    assert len(TOKENS) < rig.card.max_sequence_tokens < 2 * len(TOKENS)
    expected, _ = PoolingRig(qwen, **EMBED).pool(specs_of(prompts))
    assert np.array_equal(rig.pool(specs_of(prompts))[0], expected)


def test_a_model_saved_without_a_head_embeds_unasked(qwen):
    expected, _ = PoolingRig(qwen, **EMBED).pool(specs_of(PROMPTS))
    with_config(without_output_layer(qwen), architectures=["Qwen3Model"])
    assert np.array_equal(PoolingRig(qwen).pool(specs_of(PROMPTS))[0], expected)


def test_a_score_head_reads_the_last_token_that_is_no_padding(folder, tmp_path):
    copy = with_score_head(shutil.copytree(folder, tmp_path / "copy"), 3, pad_token_id=7)
    prompts = [*PROMPTS, [5, 7, 6, 7, 7], [7, 7]]
    expected = reference(transformers.AutoModelForSequenceClassification, copy, prompts)
    vectors, _ = PoolingRig(copy, dtype="float32").pool(specs_of(prompts))
    np.testing.assert_allclose(vectors, torch.stack(expected), atol=1e-4)


def assert_scores_yes_against_no(folder):
    logprobs = reference_logprobs(folder, TOKENS)[[SHARED, -1]]
    rig = PoolingRig(write_word_tokenizer(folder), dtype="float32", **score_by("w11", "w12"))
    scores, _ = rig.pool(specs_of([TOKENS[: SHARED + 1], TOKENS]))
    np.testing.assert_allclose(scores[:, 0], logprobs[:, 12] - logprobs[:, 11], atol=1e-3)


@pytest.mark.parametrize("name", ["gemma2", "granite"])  # their logits are capped, and scaled
def test_a_causal_model_scores_one_token_against_another(tmp_path, name):
    write, name = OTHER_WRITERS[name]
    assert_scores_yes_against_no(write(tmp_path, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_WRITERS)
def test_every_family_can_score(tmp_path, name):
    write, name = OTHER_WRITERS[name]
    assert_scores_yes_against_no(write(tmp_path, name))


def test_quantised_layers_give_nearly_the_same_scores(qwen):
    exact, quantised = (
        PoolingRig(qwen, quantization=kind, **score_by("w11", "w12")).pool(specs_of(PROMPTS))[0]
        for kind in (None, "int8")
    )
    assert 0 < abs(quantised - exact).max() < 0.2


@pytest.mark.parametrize("device", ["npu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_decoder_pools_on_an_accelerator(qwen, device, monkeypatch):
    prompts = [TOKENS[:30], TOKENS[:20] + TOKENS[:4]]
    expected, _ = PoolingRig(qwen, **EMBED).pool(specs_of(prompts))
    choose = {"cuda": choose_cuda, "npu": choose_npu}[device]
    monkeypatch.setattr(pooling, "choose_backend", lambda _, x: choose(x, torch.device("cpu")))
    with proof.stand_in_for(device):
        flags = {"dtype": "float16", "kv_cache_dtype": "auto", "enforce_eager": True}
        rig = PoolingRig(qwen, max_num_batched_tokens=32, **EMBED | flags)
        vectors, num_cached = rig.pool(specs_of(prompts))
    assert (rig.card.backend, num_cached) == (device, [0, 20])
    np.testing.assert_allclose(vectors, expected, atol=0.03)


def test_tokens_can_be_labels(qwen):
    rig = PoolingRig(qwen, dtype="float32", **score_by("w4", "w9", method="no_post_processing"))
    [logits] = reference(transformers.AutoModelForCausalLM, qwen, [TOKENS])
    assert rig.card.encoder.labels == ("w4", "w9")
    np.testing.assert_allclose(rig.pool(specs_of([TOKENS]))[0][0], logits[-1, [4, 9]], atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"convert": "classify"}, r"has no classifier \(score.weight\)"),
        (EMBED | {"backend": "fake"}, "cannot run a model that pools"),
        (EMBED | {"max_model_len": 4096}, "the model has 2048 positions"),
    ],
)
def test_what_cannot_be_pooled_is_refused_at_start(qwen, flags, words):
    with pytest.raises(StartupError, match=words):
        PoolingRig(qwen, **flags)


def test_a_bad_sequence_fails_alone(qwen, monkeypatch):
    rig, forward = PoolingRig(qwen, **EMBED), DecoderPooler.forward
    expected, _ = rig.pool(specs_of([TOKENS], cache_salt="before"))

    def fussy(self, plan):
        if plan.token_ids[-2:] == [4, 4]:
            raise ValueError
        if len(plan.token_ids) > 100:
            raise StepTooLargeError
        forward(self, plan)

    monkeypatch.setattr(DecoderPooler, "forward", fussy)
    bad = [
        *specs_of([[4, 4], [], [515], [3] * 2049]),
        SequenceSpec([3], 5),
        SequenceSpec([3], 0, pooling=PoolingSpec()),  # from a gateway that knows only encoders
    ]
    good, *problems = rig.run([*specs_of([TOKENS]), *bad])
    assert good.vector == expected.tobytes()
    assert [problem.status for problem in problems] == [500, 400, 400, 400, 400, 500]
    assert "newer gateway" in problems[-1].message
