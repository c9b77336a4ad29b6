"""Bad input is refused by name before anything runs, and untidy input is understood."""

import json
import tracemalloc

import pytest

from tests.gateway.fake_fleet import served_model
from tests.gateway.serving import CHAT, COMPLETIONS, HELLO, RESPONSES, serve
from tests.gateway.tool_templates import TEMPLATES

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": [49152]}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"suffix": "end", "echo": True}, "suffix"),
        (COMPLETIONS, {"prompt_logprobs": 1}, "prompt_logprobs"),
        (RESPONSES, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (CHAT, {"allowed_token_ids": []}, "allowed_token_ids"),
        (CHAT, {"allowed_token_ids": [5, 49152]}, "allowed_token_ids"),
        (CHAT, {"bad_words": ["a", ""]}, "bad_words[1]"),
        (CHAT, {"bad_words": ["é" * 65]}, "bad_words[0]"),
        (CHAT, {"bad_words": ["a"] * 1025}, "bad_words"),
        (CHAT, {"thinking_token_budget": -2}, "thinking_token_budget"),
        (CHAT, {"thinking_token_budget": True}, "thinking_token_budget"),
        (CHAT, {"functions": [{"name": "g"}], "tools": [tool()]}, "functions"),
        (CHAT, {"functions": [{"name": "f"}] * 2}, "functions[1].name"),
        (CHAT, {"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "function_call"),
        (CHAT, {"function_call": {"name": "g"}}, "function_call"),
        (RESPONSES, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"tools": [{"type": "custom", "function": {"name": "f"}}]}, "tools[0].custom"),
        (
            CHAT,
            {"tools": [{"type": "custom", "custom": {"name": "f", "format": {"type": "grammar"}}}]},
            "tools[0].custom.format.grammar",
        ),
        (
            RESPONSES,
            {"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]},
            "tools[0].format.syntax",
        ),
        (CHAT, {"logit_bias": {"70000": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"stop_token_ids": [49152]}, "stop_token_ids"),
        (CHAT, {"seed": 10**20}, "seed"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_new_tokens": 0}, "max_new_tokens"),
        (RESPONSES, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": 4, "min_tokens": 5}, "min_tokens"),
        (CHAT, {"temperature": "nan"}, "temperature"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stop": 7}, "stop"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"lora_request": {"name": "x"}}, "lora_request"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"guided_json": "{"}, "guided_json"),
        (CHAT, {"guided_choice": []}, "guided_choice"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        (CHAT, {"structured_outputs": {"regexp": "a"}}, "structured_outputs"),
        (CHAT, {"tools": [tool()], "guided_regex": ".*"}, "guided_regex"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [tool()], "tool_choice": tool("g")}, "tool_choice"),
        (CHAT, {"tools": [tool(), tool()]}, "tools[1].function.name"),
        (CHAT, {"tools": [tool('a"b')]}, "tools[0].function.name"),
        (CHAT, {"tools": [tool(parameters={"type": "string"})]}, "tools[0].function.parameters"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"background": True, "store": False}, "background"),
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "input_text", "text": "x"}]}, "input[0].type"),
        (RESPONSES, {"input": "word " * 9000}, "input"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0].name"),
        (RESPONSES, {"tools": [{"name": "f"}, {"name": "f"}]}, "tools[1].name"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (
            RESPONSES,
            {"response_format": {"type": "text"}, "text": {"format": {"type": "json_object"}}},
            "text.format",
        ),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
    ],
)
def test_bad_value_is_refused_by_name_before_any_stream(gateway, fleet, path, fields, param):
    assert gateway.refusal(path, stream=True, **fields)["param"] == param
    assert fleet.specs == []


@pytest.mark.parametrize(
    ("path", "fields", "ours"),
    [
        (CHAT, {"system": "Be brief."}, 'role "system"'),
        (CHAT, {"logprob_token_ids": [5]}, "logprobs"),
        (CHAT, {"extra_body": {"top_k": 1}}, "top of the body"),
        (CHAT, {"options": {"num_predict": 1}}, "top of the body"),
        (CHAT, {"format": "json"}, "response_format"),
        (CHAT, {"text": {"format": {"type": "json_object"}}}, "response_format"),
        (CHAT, {"max_new_tokens": 1, "max_tokens": 2}, "only max_tokens"),
        (CHAT, {"truncation_side": "right"}, "from its start"),
        (COMPLETIONS, {"images": ["aGk="]}, "image_url"),
        (COMPLETIONS, {"image_data": [{"data": "aGk="}]}, "image_url"),
        (CHAT, {"stop_sequences": ["a"], "stop": ["b"]}, "only stop"),
        (COMPLETIONS, {"max_length": 9}, "max_tokens"),
        (COMPLETIONS, {"tools": [tool()]}, "/v1/chat/completions"),
        (RESPONSES, {"system": "Be brief."}, "instructions"),
        (RESPONSES, {"extra_body": {"top_k": 1}}, "top of the body"),
        (RESPONSES, {"max_tokens": 1, "max_output_tokens": 2}, "only max_output_tokens"),
    ],
)
def test_field_that_would_have_no_effect_is_refused_with_ours(gateway, path, fields, ours):
    error = gateway.refusal(path, **fields)
    assert error["param"] == next(iter(fields))
    assert ours in error["message"]


def test_an_image_beside_a_messages_content_is_not_dropped(gateway):
    message = {"role": "user", "content": "What is this?"}
    error = gateway.refusal(CHAT, messages=[message | {"images": ["aGk="]}])
    assert "images" in error["message"]
    assert gateway.reply(CHAT, messages=[message | {"images": []}])["choices"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
@pytest.mark.parametrize("name", ["max_new_tokens", "n_predict", "max_output_tokens", "max_tokens"])
def test_token_limit_is_honoured_under_any_name(gateway, fleet, path, name):
    gateway.reply(path, min_new_tokens=1, **{name: 2})
    assert (fleet.specs[0].min_tokens, fleet.specs[0].max_tokens) == (1, 2)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
@pytest.mark.parametrize("name", ["max_new_tokens", "n_predict", "num_predict"])
def test_a_limit_of_minus_one_leaves_the_rest_of_the_context(gateway, fleet, path, name):
    gateway.reply(path, **{name: -1})
    assert fleet.specs[0].max_tokens == 8192 - len(fleet.specs[0].prompt_ids)
    gateway.reply(path, **{name: -1}, max_tokens=5)
    assert fleet.specs[0].max_tokens == 5


def test_a_batch_that_is_too_large_is_not_sent_to_a_flag_that_would_not_help(gateway):
    error = gateway.post("/v1/batches", metadata={"note": "x" * 2**17}).json()["error"]
    assert error["code"] == "request_too_large"
    assert error["message"].endswith("shorten its metadata.")


def test_stop_sequences_stop(gateway):
    reply = gateway.reply(COMPLETIONS, stop_sequences=[" there"])
    assert reply["choices"][0]["text"] == "Hello"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(("max_tokens", "room"), [(50, 50), (1, 1), (8191, 6144), (9000, 2048)])
def test_truncating_to_what_fits_leaves_room_for_the_answer(gateway, fleet, path, max_tokens, room):
    text = "word " * 9000
    fields = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    gateway.reply(path, truncate_prompt_tokens=-1, max_tokens=max_tokens, **fields)
    [spec] = fleet.specs
    assert (len(spec.prompt_ids), spec.max_tokens) == (8192 - room, room)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_text_of_any_length_can_be_truncated(gateway, fleet, path):
    def kept(text):
        message = {"role": "user", "content": text}
        fields = {"messages": [message]} if path == CHAT else {"prompt": text}
        gateway.reply(path, truncate_prompt_tokens=100, **fields)
        return fleet.specs[0].prompt_ids

    assert kept("word " * 300_000 + "end") == kept("word " * 200 + "end")


def test_a_chat_of_many_turns_is_measured_by_its_tokens(gateway, fleet):
    fleet.served = served_model(context_length=2**17, num_blocks=2**14)
    messages = [{"role": "user", "content": " information" * 20}] * 4000
    gateway.reply(CHAT, messages=messages)
    assert 100_000 < len(fleet.specs[0].prompt_ids) < 101_000


def test_error_gives_the_rule_and_the_value(gateway):
    message = gateway.refusal(CHAT, top_p=1.7)["message"]
    assert message == "top_p must be less than or equal to 1, got 1.7."


def test_unknown_model_is_a_404(gateway):
    assert gateway.refusal(CHAT, 404, model="other")["code"] == "model_not_found"


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": None, "stop": None, "n": None, "response_format": None, "logit_bias": None},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False},
        {"stream_options": {"include_usage": True}},
        {"unheard_of": {"a": 1}, "user": "me", "store": True, "metadata": {"a": "b"}},
        {"best_of": 1, "use_beam_search": False, "bad_words": [], "modalities": ["text"]},
        {"response_format": {"type": "text"}, "top_logprobs": 0, "structured_outputs": {}},
        {"n_predict": -1, "stop_sequences": [], "grammar": "", "extra_body": {}, "system": ""},
        {"model": None, "temperature": "1", "n": 1.0},
    ],
)
def test_harmless_fields_change_nothing(gateway, fleet, fields):
    gateway.reply(CHAT, seed=1)
    expected = fleet.specs
    assert gateway.reply(CHAT, seed=1, **fields)["choices"][0]["message"]["content"]
    assert fleet.specs == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
def test_body_is_read_whatever_its_mark_or_content_type(gateway, encoding, content_type):
    body = json.dumps({"prompt": "größer 🚲", "echo": True}, ensure_ascii=False).encode(encoding)
    headers = {"content-type": content_type} if content_type else {}
    response = gateway.http.post(COMPLETIONS, content=body, headers=headers)
    assert response.json()["choices"][0]["text"].startswith("größer 🚲")


@pytest.mark.parametrize(
    ("spelled", "read"),
    [
        (rb"a\ud83e", "a\ufffd"),
        (rb"\uDD14\ud83e\ud83e\udd14", "\ufffd\ufffd🤔"),
        (rb"\\ud83e \\\ud83e", "\\ud83e \\\ufffd"),
        (b"a\xed\xa0\xbe", "a\ufffd"),
    ],
)
def test_lone_surrogate_is_read_as_a_replacement_character(gateway, spelled, read):
    body = b'{"echo": true, "max_tokens": 0, "prompt": "%b"}' % spelled
    assert gateway.http.post(COMPLETIONS, content=body).json()["choices"][0]["text"] == read


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "it is empty"),
        (b"{", "it ends too soon"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\xe9"}', "send it as UTF-8"),
        (b'{"n": NaN}', "at 'NaN}'"),
        (b'{"n": 1,}', "trailing comma"),
        (b'{"n": 1e999}', "out of range"),
    ],
)
def test_body_that_is_no_json_object_is_a_400_that_names_the_cause(gateway, body, cause):
    response = gateway.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(("depth", "status"), [(127, 200), (128, 400), (200_000, 400)])
def test_nesting_is_limited(gateway, depth, status):
    body = '{"prompt": "a", "extra": ' + "[" * depth + "]" * depth + "}"
    assert gateway.http.post(COMPLETIONS, content=body).status_code == status


@pytest.mark.parametrize(
    ("path", "at_limit", "past_limit"),
    [
        (CHAT, {"n": 128}, {"n": 129}),
        (COMPLETIONS, {"prompt": ["a"] * 4096}, {"prompt": ["a"] * 2049, "n": 2}),
        (CHAT, {"stop": ["x"] * 256}, {"stop": ["x"] * 257}),
        (CHAT, {"stop": "x" * 1024}, {"stop": "x" * 1025}),
        (
            CHAT,
            {"tools": [tool(f"f{i}") for i in range(512)]},
            {"tools": [tool(f"f{i}") for i in range(513)]},
        ),
    ],
)
def test_documented_limits(gateway, path, at_limit, past_limit):
    gateway.reply(path, max_tokens=1, **at_limit)
    assert gateway.refusal(path, **past_limit)["code"] == "limit_exceeded"


def test_deepest_nesting_that_may_be_allowed_is_served():
    schema = {}
    for _ in range(194):
        schema = {"not": schema}
    call = {"function": {"name": "f", "arguments": json.dumps(schema)}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    with serve(max_json_depth=200) as gateway:
        gateway.fleet.served = served_model(TEMPLATES["hermes"])
        assert gateway.reply(CHAT, messages=messages, tools=[tool(parameters=schema)])["choices"]
        assert gateway.reply(RESPONSES, tools=[{"name": "f", "parameters": schema}])["output"]


def test_body_size_is_limited_whether_declared_or_not():
    body = json.dumps({"prompt": "a" * 1000}).encode()
    with serve(max_body_bytes=1000) as gateway:
        assert gateway.http.post(COMPLETIONS, content=body).status_code == 413
        assert gateway.http.post(COMPLETIONS, content=iter([body])).status_code == 413


@pytest.mark.parametrize(
    ("path", "frame", "item", "cause"),
    [
        (COMPLETIONS, b'{"prompt": [%b1]}', b"300,", "--max-json-values"),
        (COMPLETIONS, b'{"prompt": [%b"a"]}', b'"ab",', "strings"),
        (COMPLETIONS, b'{"prompt": [%b[1]]}', b"[1000],", "objects and arrays"),
        (
            CHAT,
            b'{"messages": [{"role": "user", "content": [%b""]}]}',
            b'{"type": "text", "text": "a few words"},',
            "split",
        ),
    ],
    ids=["token ids", "texts", "lists", "content parts"],
)
def test_crowded_body_is_refused_before_its_values_are_built(gateway, path, frame, item, cause):
    body = frame % (item * (17_000_000 // len(item)))
    tracemalloc.start()
    try:
        error = gateway.http.post(path, content=body).json()["error"]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (error["code"], cause in error["message"]) == ("limit_exceeded", True)
    assert peak_bytes < 5 * len(body)


def test_what_strings_hold_is_not_counted_as_values(gateway):
    assert gateway.reply(CHAT, unheard_of=["\\", '"[{,' * 600_000])["choices"]
