"""Tiny encoders with random weights, of sizes that fill no vector register evenly."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import PoolingSpec, SequenceSpec
from stanchion_worker import _kernels
from stanchion_worker.backends.builtin import choose_backend
from stanchion_worker.backends.cpu import startup
from stanchion_worker.encoder_runner import EncoderRunner
from stanchion_worker.models.sentence_transformers import describe, is_encoder
from stanchion_worker.runner import RunnerOptions

SIZES = {
    "vocab_size": 50,
    "hidden_size": 3 * 38,
    "num_attention_heads": 3,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "max_position_embeddings": 80,
}
BACKENDS = ["portable", *_kernels.instruction_sets()]
POOLINGS = {
    "cls": lambda rows: rows[0],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0).values,
    "mean_sqrt_len_tokens": lambda rows: rows.mean(0) * len(rows) ** 0.5,
    "lasttoken": lambda rows: rows[-1],
}
_rng = random.Random(0)
SPECS = [
    SequenceSpec(_rng.choices(range(2, 50), k=length), 0, pooling=PoolingSpec(second_start))
    for length, second_start in [(1, None), (7, 3), (32, None), (33, 20), (78, 1)]
]


def write(folder, architecture, **fields):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**SIZES | fields)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder)
    return model


def write_stages(folder, pooling, *more):
    names = ["Transformer", "Pooling", *more]
    modules = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in names]
    (folder / "modules.json").write_text(json.dumps(modules))
    if pooling is not None:
        (folder / "Pooling").mkdir()
        (folder / "Pooling/config.json").write_text(json.dumps(pooling))


def load(folder, backend, num_threads=1):
    """`backend` is the portable one, or an instruction set of the cpu one."""
    options = RunnerOptions(folder=folder, device="cpu", num_threads=num_threads)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(startup.INSTRUCTION_SET_VARIABLE, backend)
        choice = choose_backend("portable" if backend == "portable" else "cpu", options)
        return EncoderRunner(describe(folder), *choice)


def run_reference(model, spec):
    token_ids = torch.tensor([spec.prompt_ids])
    segments = torch.zeros_like(token_ids)
    if spec.pooling.second_start and model.config.type_vocab_size > 1:
        segments[0, spec.pooling.second_start :] = 1
    return model(input_ids=token_ids, token_type_ids=segments)[0][0]


@pytest.mark.parametrize("pooling", POOLINGS)
def test_embeddings_match_transformers(tmp_path, pooling):
    model = write(tmp_path, "BertModel")
    write_stages(tmp_path, {"pooling_mode": pooling})
    expected = torch.stack([POOLINGS[pooling](run_reference(model, spec)) for spec in SPECS])
    for backend in BACKENDS:
        np.testing.assert_allclose(load(tmp_path, backend).encode(SPECS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("Bert", {}),
        ("Bert", {"hidden_act": "relu"}),
        ("Roberta", {"type_vocab_size": 1}),
        ("XLMRoberta", {"type_vocab_size": 1}),
    ],
)
def test_classifiers_match_transformers(tmp_path, family, fields):
    model = write(tmp_path, f"{family}ForSequenceClassification", num_labels=3, **fields)
    expected = torch.stack([run_reference(model, spec) for spec in SPECS])
    for backend in BACKENDS:
        np.testing.assert_allclose(load(tmp_path, backend).encode(SPECS), expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForSequenceClassification"])
def test_the_kernels_give_the_same_bits_in_any_batch(tmp_path, architecture):
    write(tmp_path, architecture)
    for backend in _kernels.instruction_sets():
        model, on_two_threads = load(tmp_path, backend), load(tmp_path, backend, 2)
        assert "by torch" not in model.arithmetic
        alone = np.concatenate([model.encode([spec]) for spec in SPECS])
        assert np.array_equal(model.encode(SPECS), alone)
        assert np.array_equal(on_two_threads.encode(SPECS[::-1])[::-1], alone)


@pytest.mark.parametrize("operation", ["layer_norm", "activation", "bidirectional_attention"])
def test_a_kernel_that_fails_the_self_check_is_replaced(tmp_path, monkeypatch, caplog, operation):
    write(tmp_path, "BertForSequenceClassification")
    monkeypatch.setattr(
        _kernels, operation, lambda processor, *_: _kernels.scaled_sum(processor, 1)
    )
    actual = load(tmp_path, "generic").encode(SPECS)
    (warning,) = caplog.messages
    assert f"{operation} failed its self-check" in warning
    np.testing.assert_allclose(actual, load(tmp_path, "portable").encode(SPECS), atol=1e-4)


def test_the_layers_are_one_native_program(tmp_path, monkeypatch):
    write(tmp_path, "BertForSequenceClassification")
    run, calls = _kernels.Program.run, []
    monkeypatch.setattr(_kernels.Program, "run", lambda *given: calls.append(run(*given)))
    runner = load(tmp_path, "generic")
    calls.clear()
    runner.encode(SPECS)
    assert len(calls) == 1


def test_an_unknown_activation_is_refused(tmp_path):
    write(tmp_path, "BertModel", hidden_act="mish")
    with pytest.raises(StartupError, match=r"'mish' \(hidden_act\)"):
        load(tmp_path, "portable")


def write_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "bert"} | fields))


@pytest.mark.parametrize(
    ("fields", "activation"),
    [
        ({}, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, None),
    ],
)
def test_a_cross_encoder_has_a_sigmoid_unless_it_says_otherwise(tmp_path, fields, activation):
    write_config(tmp_path, architectures=["BertForSequenceClassification"], num_labels=1, **fields)
    assert describe(tmp_path).traits.activation == activation


@pytest.mark.parametrize(
    ("fields", "pooling", "stages", "words"),
    [
        ({"model_type": "qwen3"}, {"pooling_mode": "mean"}, [], "type is 'qwen3'"),
        ({"position_embedding_type": "relative_key"}, {"pooling_mode": "mean"}, [], "position_emb"),
        ({}, {"pooling_mode": "mean"}, ["Dense"], "lists Dense"),
        ({}, {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, [], "cls and max"),
        ({}, None, [], "Pooling/config.json is missing"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, fields, pooling, stages, words):
    write_config(tmp_path, **fields)
    write_stages(tmp_path, pooling, *stages)
    assert is_encoder(tmp_path)
    with pytest.raises(StartupError, match=words):
        describe(tmp_path)
