"""A GGUF file with random weights and SmolLM2's vocabulary, behind a real server."""

import json

import pytest

from tests.harness.stack import Stack
from tests.worker.checkpoint.gguf.tiny_gguf import smollm2_vocabulary, write_gguf

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "東京"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    metadata = {"tokenizer.chat_template": TEMPLATE, "general.sampling.top_k": 1}
    write_gguf(folder / "tiny-v1.5-Q8_0.gguf", smollm2_vocabulary() | metadata, split_max_tensors=6)
    logs = tmp_path_factory.mktemp("logs")
    with Stack(logs, model=f"{folder}:q8_0", env={"HF_ASSETS_CACHE": str(logs)}) as stack:
        stack.serve()
        yield stack


def chat(stack, **fields):
    return stack.client.chat.completions.create(model=stack.model, messages=MESSAGES, **fields)


def test_the_model_goes_by_the_name_that_it_was_given(stack):
    assert chat(stack, max_tokens=2).model == stack.model
    assert stack.client.models.retrieve(stack.model).id == stack.model
    assert stack.metric("vllm:generation_tokens_total", model_name=stack.model) >= 2


def test_the_files_template_and_sampling_defaults_apply(stack):
    replies = [chat(stack, max_tokens=8, seed=seed) for seed in (1, 2)]
    assert replies[0].choices == replies[1].choices
    tokens = stack.http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"]
    assert tokens == [1, 4093, 198, 19556, 2, 198, 1, 520, 9531, 198]


@pytest.mark.parametrize("token_id", [0, 2], ids=["known by its text", "stated"])
def test_an_end_token_ends_the_answer(stack, token_id):
    [choice] = chat(stack, max_tokens=5, logit_bias={str(token_id): 100}).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "")


def test_a_schema_is_enforced(stack):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    content = chat(stack, max_tokens=200, response_format=form).choices[0].message.content
    assert json.loads(content) in ({"city": "Zürich"}, {"city": "東京"})


def test_a_tool_is_called(stack):
    tools = [{"type": "function", "function": {"name": "visit", "parameters": SCHEMA}}]
    choice = {"type": "function", "function": {"name": "visit"}}
    reply = chat(stack, max_tokens=200, tools=tools, tool_choice=choice)
    [call] = reply.choices[0].message.tool_calls
    assert call.function.name == "visit"
    assert json.loads(call.function.arguments) in ({"city": "Zürich"}, {"city": "東京"})
