"""Failures that were reported against other servers, each as it happened.

The one in which an idle server met a slow step is in test_worker_faults.py.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from stanchion_worker.checkpoint import model_files
from tests import checkpoints
from tests.harness.servers import MODEL, wait_until
from tests.harness.stack import Stack


def strict_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TEXT = {"type": "string"}
MATH_SCHEMA = strict_object(
    steps={"type": "array", "items": strict_object(explanation=TEXT, output=TEXT)},
    final_answer=TEXT,
)


def cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def check_six_turns(stack, model):
    messages, previous_prompt_tokens = [], 0
    for question in ("Hello", "Name a fruit", "Another?", "Why that one?", "Go on", "Thanks"):
        messages.append({"role": "user", "content": question})
        reply = stack.client.chat.completions.create(
            model=model, messages=messages, max_tokens=12, seed=1
        )
        assert cached_tokens(reply) >= previous_prompt_tokens
        previous_prompt_tokens = reply.usage.prompt_tokens
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    assert previous_prompt_tokens > 128


def test_every_turn_of_a_chat_hits_the_cache(any_server):
    check_six_turns(any_server, any_server.model)


@pytest.mark.parametrize(
    ("backend", "block_size"),
    [("cpu", 128), ("portable", 128), pytest.param("portable", 16, marks=pytest.mark.slow)],
)
def test_a_chat_hits_the_cache_with_vllms_flags_as_typed(tmp_path, backend, block_size):
    folder = model_files.locate(MODEL, None)
    with Stack(tmp_path) as stack:
        flags = (
            f"--model={folder} --trust-remote-code --enforce-eager --max-model-len 8192 "
            "--enable-prefix-caching --gpu-memory-utilization=0.9 --tensor_parallel 1 "
            f"--port {stack.port} --served-model-name=llama31 --block-size {block_size}"
        )
        stack.start(
            "serve", *flags.split(), env={"STANCHION_BACKEND": backend, "STANCHION_THREADS": "1"}
        )
        stack.wait_until_healthy()
        assert f"on the {backend} backend" in stack.log
        check_six_turns(stack, "llama31")


def ask_yes_or_no(stack, prompts):
    def ask(prompt):
        return stack.client.completions.create(
            model=stack.model,
            prompt=prompt,
            temperature=0.6,
            top_p=0.15,
            max_tokens=4,
            seed=7,
            logprobs=1,
            extra_body={"structured_outputs": {"regex": "yes|no"}},
        )

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(ask, prompts))


def test_bulk_answers_are_the_same_in_a_starved_pool_as_without_a_cache(tmp_path):
    rules = "Say whether the number is large. " * 9
    prompts = [
        f"Task {n % 3}. {rules}Is {n * 7919}{' really' * (n % 16)} large?" for n in range(40)
    ]
    answers = {}
    for flags in (["--no-enable-prefix-caching"], ["--kv-cache-memory", 23040 * 16 * 12]):
        with Stack(tmp_path) as stack:
            stack.serve(*flags)
            replies = ask_yes_or_no(stack, prompts)
            answers[flags[0]] = [(r.choices[0].text, r.choices[0].logprobs) for r in replies]
            assert any(map(cached_tokens, replies)) == (flags[0] == "--kv-cache-memory")
    assert answers["--kv-cache-memory"] == answers["--no-enable-prefix-caching"]
    assert {text for text, _ in answers["--kv-cache-memory"]} <= {"yes", "no"}


def test_bulk_requests_compute_their_shared_prefix_once(any_server):
    ask_yes_or_no(any_server, ["compile the grammar first"])
    replies = ask_yes_or_no(any_server, [[*range(2000, 2400), 3000 + n, 198] for n in range(24)])
    assert sorted(map(cached_tokens, replies)) == [0] + [400] * 23


def test_a_strict_schema_is_served(any_server):
    reply = any_server.client.chat.completions.create(
        model=any_server.model,
        messages=[{"role": "user", "content": "How can I solve 8x + 7 = -23?"}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "math_reasoning", "strict": True, "schema": MATH_SCHEMA},
        },
        seed=2,
        temperature=0.5,
        frequency_penalty=0.3,
        max_tokens=600,
    )
    assert reply.choices[0].finish_reason == "stop"
    jsonschema.validate(json.loads(reply.choices[0].message.content), MATH_SCHEMA)


def test_a_short_repeated_prompt_hits_and_the_log_and_metrics_say_so(any_server):
    hits = any_server.metric("vllm:prefix_cache_hits_total")
    log_start = len(any_server.log)
    replies = [
        any_server.client.completions.create(
            model=any_server.model, prompt="Tell me a joke", max_tokens=1
        )
        for _ in range(100)
    ]
    assert {r.usage.prompt_tokens - cached_tokens(r) for r in replies[1:]} == {1}
    assert any_server.metric("vllm:prefix_cache_hits_total") - hits == sum(
        map(cached_tokens, replies)
    )
    wait_until(lambda: re.search(r"hit rate [1-9]", any_server.log[log_start:]), "the log line")


def test_sampling_defaults_come_from_the_generation_config(tmp_path):
    folder = checkpoints.write_qwen2(tmp_path / "model", with_tokenizer=True)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": 2}))
    with Stack(tmp_path, model=str(folder)) as stack:
        stack.serve()

        def texts(**fields):
            body = {"prompt": "Tell me a joke", "max_tokens": 8, "n": 4, **fields}
            return {
                c["text"] for c in stack.http.post("/v1/completions", json=body).json()["choices"]
            }

        assert len(texts()) == 1
        assert len(texts(top_k=1000, temperature=2, seed=1)) > 1
