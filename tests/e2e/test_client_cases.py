"""Requests that break other servers, sent to the real model.

`logit_bias` steers so small a model into the fault every time.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gateway.serving import raw_post
from tests.harness.servers import MODEL, wait_until

NEWLINE, SPACE, TAB, LETTER_A, DIGIT_1, QUOTE, END_OF_TURN = 198, 216, 197, 81, 33, 18, 2
STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["celsius", "fahrenheit"]},
    },
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
NAMED = {"type": "function", "function": {"name": "weather"}}


def chat(server, messages=STORY, **fields):
    """Every field goes into the body as it is, null or unknown."""
    stream = fields.pop("stream", False)
    body = {"seed": 1, "max_tokens": 8, **fields}
    return server.client.chat.completions.create(
        model=MODEL, messages=messages, stream=stream, extra_body=body
    )


def complete(server, prompt, **fields):
    return server.http.post("/v1/completions", json={"prompt": prompt, **fields}).json()["choices"]


def text_of(reply):
    return reply.choices[0].message.content


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def constrained(server, schema, favoured=(), **fields):
    return chat(
        server,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        logit_bias={str(token_id): 100 for token_id in favoured},
        **{"max_tokens": 96, **fields},
    )


def valid_values(reply, schema):
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    values = [json.loads(choice.message.content) for choice in reply.choices]
    for value in values:
        jsonschema.validate(value, schema)
    return values


def start_neighbour(stack):
    return chat(stack, stream=True, temperature=0.9, max_tokens=16, ignore_eos=True)


@pytest.fixture(scope="module")
def undisturbed_text(embedded_stack):
    return streamed_text(start_neighbour(embedded_stack))


@pytest.fixture(autouse=True)
def neighbour(server, undisturbed_text):
    stream = start_neighbour(server)
    yield
    assert streamed_text(stream) == undisturbed_text


def test_seeded_request_is_identical_cold_cached_and_batched(server):
    def ask(seed):
        fields = {"temperature": 0.9, "logprobs": True, "top_logprobs": 3, "max_tokens": 12}
        return chat(server, seed=seed, cache_salt="seeded", **fields)

    cold, cached = ask(7), ask(7)
    with ThreadPoolExecutor(6) as pool:
        batched, *others = pool.map(ask, range(7, 13))

    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert cached.usage.prompt_tokens_details.cached_tokens > 0
    assert cold.choices == cached.choices == batched.choices
    assert any(other.choices != cold.choices for other in others)


@pytest.mark.parametrize(
    ("schema", "favoured", "keywords"),
    [
        (
            {"type": "string", "pattern": "^[a-f]{6,9}$", "maxLength": 6},
            LETTER_A,
            "pattern|maxLength",
        ),
        (
            {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True},
            DIGIT_1,
            "uniqueItems",
        ),
    ],
)
def test_keyword_is_enforced_or_refused_by_name(server, schema, favoured, keywords):
    try:
        assert valid_values(constrained(server, schema, [favoured]), schema)
    except openai.BadRequestError as refusal:
        if not re.search(keywords, refusal.message):
            raise


def test_bounded_string_holds_no_raw_control_character(server):
    schema = {"type": "string", "minLength": 3, "maxLength": 8}
    assert valid_values(constrained(server, schema, [TAB]), schema)


@pytest.mark.parametrize(("escape", "character"), [('\\"', '"'), ("\\n", "\n")])
def test_bounded_string_can_hold_escapes(server, escape, character):
    schema = {"type": "string", "minLength": 3, "maxLength": 8}
    favoured = server.http.post("/tokenize", json={"prompt": escape}).json()["tokens"]
    values = valid_values(constrained(server, schema, favoured, n=4, temperature=2), schema)
    assert any(character in value for value in values)


def test_whitespace_is_bounded(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    assert valid_values(constrained(server, schema, [NEWLINE, SPACE]), schema)


def test_nothing_ends_a_constrained_answer_early(server):
    fields = {"stop": ['"', "}"], "stop_token_ids": [QUOTE], "min_tokens": 90}
    assert valid_values(constrained(server, WEATHER, [END_OF_TURN], **fields), WEATHER)


@pytest.mark.parametrize(
    "schema", [{"enum": []}, {"$ref": "#"}, {"type": "string", "pattern": "^(ab[$"}]
)
def test_impossible_schema_is_a_400(server, schema):
    with pytest.raises(openai.BadRequestError) as raised:
        constrained(server, schema, stream=True)
    assert raised.value.param == "response_format"


def test_choices_of_characters_that_span_tokens_are_valid(server):
    schema = {"enum": ["größer", "東京", "🚲"]}
    assert len(valid_values(constrained(server, schema, n=4), schema)) == 4


def test_last_allowed_token_completes_a_choice(server):
    reply = chat(server, guided_choice=["yes", "no"], max_tokens=1, n=4)
    assert {choice.message.content for choice in reply.choices} <= {"yes", "no"}


def test_smaller_max_tokens_gives_a_prefix_of_the_answer_and_length(server):
    messages = [{"role": "user", "content": "The price is 12500 dollars. Give the price as JSON."}]
    schema = {"properties": {"price": {"type": "integer"}}, "required": ["price"], "type": "object"}
    fields = {"messages": messages, "temperature": 0}
    whole = text_of(constrained(server, schema, **fields))
    assert json.loads(whole) == {"price": 12500}

    for max_tokens in (7, 10):
        reply = constrained(server, schema, max_tokens=max_tokens, **fields)
        assert whole.startswith(text_of(reply))
        assert reply.choices[0].finish_reason == "length"


def test_continued_message_is_completed_under_its_schema_or_refused(server):
    properties = {"on": {"type": "boolean"}, "dim": {"enum": [1, 2]}}
    schema = {"properties": properties, "required": ["on", "dim"], "additionalProperties": False}

    def rest_after(start):
        messages = [*STORY, {"role": "assistant", "content": start}]
        return text_of(constrained(server, schema, messages=messages, continue_final_message=True))

    for start in ('{"on": true, "dim":', '{\n  "on": true,\n  "d'):
        jsonschema.validate(json.loads(start + rest_after(start)), schema)
    with pytest.raises(openai.BadRequestError, match="cannot be continued"):
        rest_after('{"on": 7')


def test_named_tool_call_streams_its_identity_first_and_valid_arguments(server):
    chunks = list(chat(server, tools=TOOLS, tool_choice=NAMED, max_tokens=96, stream=True))

    first = chunks[0].choices[0].delta.tool_calls[0]
    assert (first.index, first.type, first.function.name) == (0, "function", "weather")
    assert first.id
    pieces = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    jsonschema.validate(json.loads("".join(call.function.arguments for call in pieces)), WEATHER)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


GREETING = {
    "type": "object",
    "properties": {"message": {"type": "string", "maxLength": 30}},
    "required": ["message"],
    "additionalProperties": False,
}
AS_GREETING = {"type": "json_schema", "json_schema": {"name": "greeting", "schema": GREETING}}
ASKED_WEATHER = [
    {"role": "user", "content": "What is the weather in Paris?"},
    {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Paris"}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "sunny, 21 C"},
]


@pytest.mark.parametrize("messages", [[{"role": "user", "content": "Say hello."}], ASKED_WEATHER])
def test_format_does_not_turn_an_answer_into_a_call(server, messages):
    fields = {"tools": TOOLS, "response_format": AS_GREETING, "temperature": 0, "max_tokens": 64}
    message = chat(server, messages, **fields).choices[0].message

    assert not message.tool_calls
    jsonschema.validate(json.loads(message.content), GREETING)


@pytest.mark.parametrize("response_format", [None, AS_GREETING])
def test_call_that_the_model_chooses_to_make_is_constrained(server, response_format):
    messages = []
    for city in ("Oslo", "Lima", "Rome", "Pune"):  # examples to imitate, with a wrong unit
        function = {"name": "weather", "arguments": json.dumps({"city": city, "unit": "kelvin"})}
        messages.append({"role": "user", "content": f"Weather in {city}?"})
        messages.append({"role": "assistant", "tool_calls": [{"function": function}]})

    fields = {"tools": TOOLS, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 96}
    reply = chat(server, messages[:-1], response_format=response_format, **fields)

    [call] = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


def test_stop_tokens_and_min_tokens_apply_to_the_text_beside_tools(server):
    def answer(**fields):
        body = {"messages": [{"role": "user", "content": "Hello"}], "tools": TOOLS}
        body |= {"temperature": 0, "max_tokens": 6, "return_token_ids": True} | fields
        [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
        return choice["token_ids"], choice["finish_reason"], choice.get("stop_reason")

    for stop_id in (0, LETTER_A):  # the first is a control token, which no grammar allows
        fields = {"stop_token_ids": [stop_id], "logit_bias": {stop_id: 100}}
        assert answer(**fields) == ([stop_id], "stop", stop_id)
        assert answer(**fields, min_tokens=3)[0][3:] == [stop_id]

    eager = {"logit_bias": {END_OF_TURN: 100}}
    assert answer(**eager, min_tokens=3)[0][3:] == [END_OF_TURN]
    token_ids, reason, _ = answer(**eager, ignore_eos=True)
    assert (len(token_ids), reason) == (6, "length")


def test_stop_tokens_and_min_tokens_neither_cut_a_call_nor_force_another(server):
    start = '<tool_call>\n{"name": "add", "arguments": {"n":'
    parameters = {"properties": {"n": {"const": 777}}, "required": ["n"]}
    [seven] = server.http.post("/tokenize", json={"prompt": "7"}).json()["tokens"]
    reply = chat(
        server,
        [{"role": "user", "content": "Add"}, {"role": "assistant", "content": start}],
        tools=[{"type": "function", "function": {"name": "add", "parameters": parameters}}],
        logit_bias={END_OF_TURN: 100},
        max_tokens=64,
        continue_final_message=True,
        stop_token_ids=[seven],
        min_tokens=60,
    )

    [call] = reply.choices[0].message.tool_calls
    assert (call.function.arguments, reply.choices[0].finish_reason) == ('{"n": 777}', "tool_calls")


def test_64_tools_compile_and_whatever_is_cut_short_ends_with_length(server):
    def tool(number):
        properties = {f"field_{number}": {"type": "string"}, "size": {"minimum": number}}
        parameters = {"properties": properties, "required": [*properties], "not": {"const": {}}}
        return {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}}

    # The grammar is the test, and the model need not read about every tool.
    fields = {"tools": list(map(tool, range(64))), "truncate_prompt_tokens": 32, "max_tokens": 4}
    for tool_choice in ("required", "auto"):
        reply = chat(server, tool_choice=tool_choice, logit_bias={END_OF_TURN: -100}, **fields)
        assert reply.choices[0].finish_reason == "length"


def test_echo_scores_the_prompt_as_transformers_does_cold_and_cached(server):
    prompt = (
        "The lighthouse keeper counted the ships that passed the rocks on that long, dark night."
    )
    token_ids = server.http.post("/tokenize", json={"prompt": prompt}).json()["tokens"]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    expected = [rows[i, token_id].item() for i, token_id in enumerate(token_ids[1:])]

    for _ in range(2):
        [choice] = complete(server, prompt, echo=True, logprobs=1, max_tokens=0)
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (choice["text"], first) == (prompt, None)
        assert rest == pytest.approx(expected, abs=0.02)


def test_stop_string_inside_tokens_is_never_sent_and_a_near_miss_is(server):
    reply = chat(server, logprobs=True, max_tokens=16)
    text, tokens = text_of(reply), [entry.token for entry in reply.choices[0].logprobs.content]
    at = next(i for i in range(1, 15) if min(map(len, tokens[i : i + 2])) > 2)
    stop = tokens[at][-2:] + tokens[at + 1][:2]

    stopped = chat(
        server, stop=[*(f"never {i}" for i in range(8)), stop], max_tokens=16, stream=True
    )
    assert streamed_text(stopped) == text[: text.index(stop)]
    assert streamed_text(chat(server, stop=f"{stop}\0", max_tokens=16, stream=True)) == text


@pytest.mark.parametrize("is_asked", [False, True])
def test_usage_chunk_comes_last_and_only_when_asked(server, is_asked):
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": is_asked})
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert (last.choices == [], last.usage is not None) == (is_asked, is_asked)


@pytest.mark.parametrize(
    "fields", [{"prompt": [49152]}, {"prompt": ""}, {"logit_bias": {70000: 1}}, {"seed": 10**20}]
)
def test_value_out_of_range_is_a_400_with_its_param(server, fields):
    response = server.http.post("/v1/completions", json={"prompt": "Hi", **fields})
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, [*fields])


def test_lone_surrogate_is_read_as_a_replacement_character(server):
    body = {"messages": [{"role": "user", "content": "Hm \ud83e"}], "seed": 1, "max_tokens": 8}
    reply = server.http.post("/v1/chat/completions", content=json.dumps(body)).json()
    expected = chat(server, [{"role": "user", "content": "Hm \ufffd"}])
    assert reply["choices"][0]["message"]["content"] == text_of(expected)


def test_long_prompt_is_refused_before_any_event_with_both_numbers(server):
    messages = [{"role": "user", "content": "word " * 9000}]
    count = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    with pytest.raises(openai.BadRequestError, match=f"8192 .* {count} ") as raised:
        chat(server, messages, stream=True)
    assert raised.value.code == "context_length_exceeded"


def test_max_tokens_is_a_ceiling_that_max_completion_tokens_overrides(server):
    reply = chat(server, max_tokens=60000, logit_bias={END_OF_TURN: 100}, min_tokens=3)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 4)
    assert chat(server, max_tokens=9, max_completion_tokens=2).usage.completion_tokens == 2


def test_nulls_idle_options_and_unknown_fields_change_nothing(server):
    untidy = {"tools": None, "stop": None, "n": None, "tool_choice": "auto", "unheard_of": [1]}
    untidy["stream_options"] = {"include_usage": True}
    expected = text_of(chat(server, temperature=0))
    assert text_of(chat(server, temperature=0, seed=None, **untidy)) == expected


def test_developer_role_and_text_parts_read_as_their_plain_forms(server):
    turns = [("system", "Shout."), ("user", "Hi"), ("assistant", "HI"), ("user", "Why?")]
    plain = [{"role": role, "content": text} for role, text in turns]
    fancy = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    fancy[0]["role"] = "developer"
    assert chat(server, fancy, logprobs=True).choices == chat(server, plain, logprobs=True).choices


def test_lists_of_token_ids_are_separate_prompts(server):
    def texts(prompt):
        return [choice["text"] for choice in complete(server, prompt, seed=1, max_tokens=4)]

    prompts = [[504, 3575, 282], [6403, 1980, 253, 655]]
    assert texts(prompts) == texts(prompts[0]) + texts(prompts[1])


def test_generation_ends_when_the_client_leaves_an_unstreamed_request(server):
    server.wait_until_idle()
    before = server.metric("vllm:generation_tokens_total")
    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}

    with raw_post(server.port, "/v1/completions", body):
        wait_until(lambda: server.metric("vllm:num_requests_running"), "the request to run")

    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") - before < 8000
