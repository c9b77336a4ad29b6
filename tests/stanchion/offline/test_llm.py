import asyncio
import json
import math
import random
import subprocess
import sys

import numpy as np
import psutil
import pydantic
import pytest
import torch

from stanchion import LLM, SamplingParams
from stanchion.offline.bulk_call import prefix_order
from stanchion_gateway.dispatch import service as gateway
from stanchion_shared.errors import StartupError, unavailable
from tests.harness.plugins.fake_backend import BYTES_PER_TOKEN, CRASH, DEVICE_ERROR_ONCE
from tests.harness.servers import MODEL
from tests.harness.stack import PLUGINS

POOL_TOKENS = 512
YES_OR_NO = SamplingParams(temperature=0.6, top_p=0.15, max_tokens=1, regex="yes|no", seed=1)


@pytest.fixture(scope="module", autouse=True)
def fake_backend(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(PLUGINS), prepend=":")
        patch.setenv("STANCHION_BACKEND", "fake")
        patch.setenv("FAKE_STATE_DIR", str(tmp_path_factory.mktemp("fake")))
        yield


@pytest.fixture(scope="module")
def llm(fake_backend):
    """A pool with room for one long prefix, and a queue that is always full."""
    memory = POOL_TOKENS * BYTES_PER_TOKEN
    with LLM(MODEL, kv_cache_memory=memory, max_queued_tokens=8000, queue_timeout=20) as llm:
        yield llm


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def test_tokens_are_limited_and_prompts_scored(llm):
    yes, no = 9805, 4607
    params = SamplingParams(
        n=2, allowed_token_ids=np.array([yes, no]), bad_words=["no"], prompt_logprobs=0
    )
    chat = [{"role": "user", "content": "Well?"}]
    for output in (*llm.generate("Is it so?", params), *llm.chat(chat, params)):
        assert [answer.text for answer in output.outputs] == [" yes" * 16] * 2
        first, *scored = output.prompt_logprobs
        assert first is None
        assert [list(entry) for entry in scored] == [[i] for i in output.prompt_token_ids[1:]]


def test_interleaved_prefixes_are_computed_once_in_a_small_pool(llm, capsys):
    rng = random.Random(0)
    prefixes = [[100 + n, *rng.choices(range(1000, 9000), k=359)] for n in range(3)]
    prompts = [[*prefixes[n % 3], *[10_000 + n] * 40] for n in range(60)]
    outputs = llm.generate(prompts, YES_OR_NO)
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert sum(400 - output.num_cached_tokens for output in outputs) == 3 * 360 + 60 * 40
    assert set(texts(outputs)) == {"yes", "no"}
    assert "hit rate 86%" in capsys.readouterr().err


def test_max_json_values_bounds_a_prompt():
    with LLM(MODEL, max_json_values=200) as llm:
        short, long = llm.generate([[100] * 10, [100] * 300], use_tqdm=False)
    assert (short.error, long.error.code) == (None, "limit_exceeded")


def test_prompts_in_arrays_are_ordered_too():
    bodies = [{"prompt": np.array([100 + n % 2, n])} for n in range(4)]
    assert prefix_order(bodies) == [0, 2, 1, 3]


def test_a_tensor_of_token_ids_is_one_prompt(llm):
    outputs = llm.generate(torch.tensor([100, 200]), SamplingParams(max_tokens=1))
    assert [output.prompt_token_ids for output in outputs] == [[100, 200]]


def test_answers_equal_those_without_a_cache(llm):
    prompts = [f"Task {n % 3}. {'Say whether it is large. ' * 40}{n * 7919}" for n in range(12)]
    params = [YES_OR_NO, SamplingParams(seed=3, max_tokens=8)] * 6
    with LLM(MODEL, enable_prefix_caching=False) as cold:
        expected = cold.generate(prompts, params)
    assert not any(output.num_cached_tokens for output in expected)
    assert texts(llm.generate(prompts, params)) == texts(expected)


def test_a_bad_prompt_fails_alone(llm):
    bad = ["", "word " * 9000, [10**6], None, math.nan, b"bytes", ["a", "b"], 7]
    outputs = llm.generate(["Hi", *bad, "\ud83e"], SamplingParams(max_tokens=2))
    assert [bool(output.error) for output in outputs] == [False, *[True] * len(bad), False]
    assert outputs[2].error.code == "context_length_exceeded"
    assert outputs[2].outputs[0].finish_reason == "error"


@pytest.mark.timeout(60)
def test_a_grammar_that_never_gets_a_verdict_fails_alone(llm, monkeypatch):
    async def give_up(*_, **__):
        raise unavailable("The grammar service is too busy", code="grammar_unavailable")

    monkeypatch.setattr(gateway, "compile_grammar", give_up)
    culprit, other = llm.generate(["a", "b"], [YES_OR_NO, SamplingParams(max_tokens=1)])
    assert (culprit.error.code, other.error) == ("grammar_unavailable", None)


def test_crashes_cost_only_the_prompt_that_causes_them(llm):
    params = SamplingParams(seed=5, max_tokens=4)
    prompts = [[50, 60 + n] for n in range(8)]
    expected = texts(llm.generate(prompts, params))
    *others, unlucky, culprit = llm.generate([*prompts, [DEVICE_ERROR_ONCE], [CRASH]], params)
    assert texts(others) == expected
    assert unlucky.error is None
    assert culprit.error


def test_chat_takes_a_pydantic_class_and_a_choice(llm):
    class Verdict(pydantic.BaseModel):
        is_large: bool

    chat = [{"role": "user", "content": "Is 9 large?"}]
    params = [
        SamplingParams(json_schema=Verdict, max_tokens=None, seed=1),
        SamplingParams(choice=["big", "small"], n=2, logprobs=1, seed=1),
    ]
    typed, chosen = llm.chat([chat, chat], params)
    assert isinstance(json.loads(typed.outputs[0].text)["is_large"], bool)
    assert "<|im_start|>user\nIs 9 large?" in typed.prompt
    assert [answer.text in ("big", "small") for answer in chosen.outputs] == [True, True]
    assert chosen.outputs[0].token_ids[0] in chosen.outputs[0].logprobs[0]


def test_it_works_inside_a_running_event_loop(llm):
    async def cell():
        return llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))

    assert len(asyncio.run(cell())[0].outputs[0].token_ids) == 3


def test_mistakes_are_explained(llm):
    with pytest.raises(ValueError, match="regex=, choice=, json_schema="):
        SamplingParams(logits_processors=[print])
    with pytest.raises(ValueError, match=r"top_p must be .* got 1\.7"):
        SamplingParams(top_p=1.7)
    with pytest.raises(ValueError, match="2 prompts but 1"):
        llm.generate(["a", "b"], [SamplingParams()])
    with pytest.raises(TypeError, match="must be a SamplingParams"):
        llm.generate("a", {"n": 2})
    with pytest.raises(TypeError, match="a list of messages"):
        llm.chat("Hello")
    with pytest.raises(ValueError, match=r"multi_modal_data\['video'\] is not supported"):
        llm.generate({"prompt": "What is this?", "multi_modal_data": {"video": b"MP4"}})
    [blind] = llm.generate({"prompt": "What is this?", "multi_modal_data": {"image": b"PNG"}})
    assert "reads only text" in blind.error.message
    with pytest.raises(TypeError, match=r"no setting max_length; did you mean max_\w+"):
        LLM(MODEL, max_length=4)
    with pytest.raises(StartupError, match="no backend 'absent'"):
        LLM(MODEL, backend="absent")


def test_closing_ends_the_engine():
    before = set(psutil.Process().children())
    with LLM(MODEL) as llm:
        started = set(psutil.Process().children()) - before
    assert started
    assert not psutil.wait_procs(started, timeout=30)[1]
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hi")


def test_importing_the_package_loads_no_service():
    code = "import sys, stanchion; sys.exit('stanchion_gateway' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_prompt_may_wait_for_longer_than_the_queue_timeout(monkeypatch):
    monkeypatch.setenv("FAKE_STEP_S", "1")
    with LLM(MODEL, max_num_seqs=1, queue_timeout=1, speculation=False) as llm:
        outputs = llm.generate([[50], [51]], SamplingParams(max_tokens=2))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [2, 2]
