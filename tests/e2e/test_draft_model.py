"""`--speculative-config` with a draft model, as a user sees it. The model drafts for itself."""

import json

import pytest

from stanchion import LLM, SamplingParams
from stanchion_shared.errors import StartupError
from tests.checkpoints import write_llama
from tests.harness.servers import MODEL
from tests.harness.stack import Stack

pytestmark = pytest.mark.slow

CONFIG = {"model": MODEL, "num_speculative_tokens": 4}
MESSAGES = [{"role": "user", "content": "Name a city, and say what it is known for."}]
SCHEMA = {"type": "object", "properties": {"about": {"type": "string"}}, "required": ["about"]}
TOOL = {"type": "function", "function": {"name": "describe", "parameters": SCHEMA}}
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 1, "frequency_penalty": 0.5, "n": 2},
    {
        "seed": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    },
    {"temperature": 0, "tools": [TOOL]},
    {"temperature": 0, "stop": [" known"]},
]


def served(logs, *flags):
    with Stack(logs) as stack:
        stack.serve("--kv-cache-memory", "256MiB", "--dtype", "float32", *flags)
        common = {"model": MODEL, "messages": MESSAGES, "max_tokens": 24, "logprobs": True}
        replies = [stack.client.chat.completions.create(**common, **each) for each in REQUESTS]
        stack.wait_until_idle()
        answers = [
            (x.system_fingerprint, x.usage.completion_tokens, each.message.content, each.logprobs)
            for x in replies
            for each in x.choices
        ]
        return answers, stack.metric("stanchion_worker_accepted_tokens_total")


@pytest.mark.parametrize("split", ["-tp=1", "-tp=2", pytest.param("-pp=2", marks=pytest.mark.slow)])
def test_answers_and_the_fingerprint_stay_the_same(tmp_path_factory, split):
    drafting = "--speculative-config", json.dumps(CONFIG)
    plain, num_accepted = served(tmp_path_factory.mktemp("logs"), split, "--no-speculation")
    assert num_accepted == 0
    drafted, num_accepted = served(tmp_path_factory.mktemp("logs"), split, *drafting)
    assert drafted == plain
    assert num_accepted > 0


def test_the_offline_api_takes_a_dict():
    with LLM(MODEL, speculative_config=CONFIG, kv_cache_memory="256MiB") as llm:
        [output] = llm.generate("The capital of France is", SamplingParams(temperature=0))
    assert output.outputs[0].text.startswith(" Paris.")


def test_a_model_that_pools_takes_no_draft_model(tmp_path):
    folder = write_llama(tmp_path, with_tokenizer=True, hidden_size=32)
    with pytest.raises(StartupError, match="writes no tokens to guess"):
        LLM(folder, convert="embed", speculative_config=CONFIG)
