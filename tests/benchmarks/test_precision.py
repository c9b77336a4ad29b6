import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import precision
from benchmarks.precision import Distance
from tests.checkpoints import write_qwen2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen2(tmp_path_factory.mktemp("tiny"), with_tokenizer=True)


@pytest.fixture(scope="module")
def arguments(folder, tmp_path_factory):
    references = tmp_path_factory.mktemp("references")
    return [str(folder), "--texts", "Python", "--threads", "1", "--references", str(references)]


def test_errors_are_of_the_top_five_and_perplexity_of_the_tokens_that_follow():
    actual = torch.zeros(3, 6)
    actual[2, 4] = -0.75
    actual[:, 5] = torch.tensor([-1.0, -3.0, 50.0])  # no token follows the last
    assert Distance.between(actual, torch.zeros(3, 6)) == Distance(0.75, 0.05, math.expm1(2))


@pytest.mark.parametrize(
    ("largest", "perplexity", "is_closer"),
    [(0.4, 0.01, True), (0.5, 0.01, False), (0.4, -0.03, False), (math.nan, 0.01, False)],
)
def test_closer_means_closer_in_both_measures(largest, perplexity, is_closer):
    assert Distance(largest, 0, perplexity).is_closer_than(Distance(0.5, 0, -0.02)) == is_closer


def test_reference_is_that_of_a_model_loaded_in_float32(folder):
    tokens = list(range(100, 120))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([tokens])).logits[0].detach().log_softmax(1)
    actual = precision.run_transformers(folder, tokens)["float32"]
    torch.testing.assert_close(actual[:, :5], expected.topk(5).values)
    torch.testing.assert_close(actual[:-1, 5], expected[range(19), tokens[1:]])


def test_each_setting_gets_a_row_and_a_rerun_needs_no_transformers(arguments, capsys, monkeypatch):
    exact, rough = "dtype=float32,kv-cache-dtype=float32", "quantization=int4"
    assert precision.main([*arguments, "--settings", exact, rough]) == 0
    lines = capsys.readouterr().out.splitlines()
    cells = [line.split("|") for line in lines[2:]]
    errors = {row[3].strip(): float(row[4]) for row in cells}
    assert errors[exact] < errors[precision.BASELINE] < errors[rough]

    monkeypatch.delattr(precision, "AutoModelForCausalLM")
    assert precision.main([*arguments, "--settings", exact]) == 0
    assert capsys.readouterr().out.splitlines() == lines[:-1]


@pytest.mark.parametrize(("scale", "status"), [(1.0, 0), (1.1, 1)])
def test_exit_status_tells_whether_the_default_keeps_the_rule(
    arguments, capsys, monkeypatch, scale, status
):
    logits_of = precision.logits_of
    monkeypatch.setattr(precision, "logits_of", lambda *given: logits_of(*given) * scale)
    assert precision.main(arguments) == status
    assert ("not closer than bfloat16" in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--settings", "dtype=int3"], "'dtype=int3' is none of"),
        (["--gpl-file", "/absent"], "there is no /absent"),
        (["/absent", "--texts", "Python"], "/absent"),
    ],
)
def test_bad_arguments_are_named(given, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        precision.main(given)
    assert message in capsys.readouterr().err
