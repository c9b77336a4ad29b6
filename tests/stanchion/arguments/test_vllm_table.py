"""tests/e2e/test_vllm_command_lines.py starts the published lines; here they are only read."""

import re
from pathlib import Path

import pytest

from scripts.write_vllm_flags import page
from stanchion.arguments.flags import Arity
from stanchion.arguments.vllm_table import IGNORED, REFUSED, WORKS
from stanchion.offline.arguments import read_arguments
from stanchion.settings import ServeSettings
from stanchion_shared.errors import StartupError
from tests.stanchion.arguments.parsing import PUBLISHED, given, served, settings

HERE = Path(__file__).parent


def flags_of(*classes):
    return [flag for rows in classes for row in rows for flag in row.flags]


def typed(flag):
    return f"{flag}{'' if flag.arity is Arity.SWITCH else ' 1'}"


def test_each_of_vllms_flags_is_in_one_class():
    flags = flags_of(WORKS, IGNORED, REFUSED)
    assert len({flag.name for flag in flags}) == len(flags)
    current = sorted(str(flag) for flag in flags if flag.is_shared)
    assert current == (HERE / "vllm-0.32-flags.txt").read_text().split()


def test_a_flag_that_works_is_a_setting_or_makes_one_and_no_other_is():
    fields = ServeSettings.model_fields.keys()
    assert {row.needs or flag.name for row in WORKS for flag in row.flags} - fields == {"config"}
    assert not fields & {flag.name for flag in flags_of(IGNORED, REFUSED)}


def test_the_manual_is_what_make_docs_writes():
    assert (HERE.parents[2] / "docs/vllm-flags.md").read_text("utf-8") == page()


def test_ignored_flags_change_no_setting_and_are_named_in_one_line():
    read = given(f"serve m {' '.join(map(typed, flags_of(IGNORED)))}")
    assert read.settings == {"model": "m"}
    assert re.findall(r"--[\w-]+", read.notice) == [str(flag) for flag in flags_of(IGNORED)]
    assert not given("serve m -tp 1").notice


@pytest.mark.parametrize("row", REFUSED, ids=lambda row: row.flags[0].name)
def test_a_refused_flag_says_what_to_do(row):
    for flag in row.flags:
        with pytest.raises(StartupError, match=f"^{flag}.*{re.escape(row.text[:-1])}$"):
            given(f"serve m {typed(flag)}")


def test_a_refused_flag_that_asks_for_nothing_is_ignored():
    read = given("serve m --load-format auto --no-skip-tokenizer-init --logprobs-mode raw_logprobs")
    assert read.ignored == ["--load-format", "--skip-tokenizer-init", "--logprobs-mode"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-dp 3", "--workers 3 --spread-workers"),
        ("-dpl 2 -dp 4", "--workers 2 --spread-workers"),
        ("-dp 4 --data-parallel-rank 3", "--spread-workers"),
        ("-dp 1 --workers 3", "--workers 3"),
        ("--max-num-queued-tokens 4k", "--max-queued-tokens 4000"),
        ("-pp 2 -tp 4", "--tensor-parallel-size 4 --pipeline-parallel-size 2"),
        ("-tp 2 -ep", "--tensor-parallel-size 2 --enable-expert-parallel"),
        ("--kv-cache-memory-bytes 1G", "--kv-cache-memory 1GiB"),
        ("--kv-cache-memory-bytes 1g", "--kv-cache-memory 1GB"),
        ("--task embed", "--runner pooling --convert embed"),
        ("--log-level CRITICAL --shutdown-timeout 5", "--log-level error --drain-timeout 5"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        (
            """--rope-scaling '{"factor": 4}' --rope-theta 10 --hf-overrides '{"a": 1}'""",
            """--hf-overrides '{"a": 1, "rope_scaling": {"factor": 4}, "rope_theta": 10}'""",
        ),
        (
            "--speculative-model d --num-speculative-tokens 2 -sc.enforce_eager true",
            """--speculative-config '{"model": "d", "num_speculative_tokens": 2}'""",
        ),
        ("""-sc '{"method": "eagle3", "model": "d"}'""", ""),
        ("--spec-model a/EAGLE-d", ""),
    ],
)
def test_a_translated_flag_is_ours(theirs, ours):
    assert settings(f"m {theirs}").model_dump() == settings(f"m {ours}").model_dump()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--headless", "needs a --node-rank above 0"),
        ("-dp 2 -tp 2 --nnodes 2", "--data-parallel-size cannot be combined"),
        ("--max-logprobs -1", "give the most that you need"),
        ("--task reward", "--task must be one of"),
        ("-dp none", "--data-parallel-size must be a whole number"),
        ("--rope-scaling yarn", "--rope-scaling is not JSON"),
        ("--structured-outputs-config.enable_in_reasoning true", "enable_in_reasoning is not"),
        ("-sc.method ngram -sc.rejection_sample_method synthetic", "cannot set rejection_sample"),
    ],
)
def test_a_value_that_cannot_be_translated_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        settings(f"m {flags}")


def test_a_token_for_the_hub_goes_to_the_environment_and_no_log():
    read = given("serve m --hf-token secret")
    assert (read.variables, read.notice) == ({"HF_TOKEN": "secret"}, "")


def test_llms_arguments_are_in_the_same_three_classes(caplog):
    arguments = {"data_parallel_size": 2, "swap_space": 4, "seed": None, "pooler_config": None}
    assert read_arguments("m", arguments | {"compilation_config": {"mode": 3}}).workers == 2
    assert caplog.messages == ["Ignoring what only tunes vLLM: --swap-space, --compilation-config"]
    with pytest.raises(StartupError, match="--skip-tokenizer-init is not supported"):
        read_arguments("m", {"skip_tokenizer_init": True})
    with pytest.raises(TypeError, match="did you mean max_model_len"):
        read_arguments("m", {"max_model_length": 4})


@pytest.mark.parametrize("line", PUBLISHED, ids=range(len(PUBLISHED)))
def test_a_published_command_line_is_read_or_refused_as_recorded(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text("port: 6379\nuvicorn-log-level: info")
    flags = line["command"].removeprefix("vllm serve")
    if "refusal" in line:
        with pytest.raises(StartupError, match=line["refusal"]):
            served(flags)
    else:
        [model] = served(flags)[1]
        assert model.model in flags


def test_nine_in_ten_published_command_lines_are_taken():
    assert len(PUBLISHED) >= 40
    assert sum("refusal" not in line for line in PUBLISHED) >= 0.9 * len(PUBLISHED)
