"""OpenAI's other forms of tools: the older `functions`, and custom tools."""

import json

import pytest

from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.protocols.openai.custom_tools import InputReader
from stanchion_shared.errors import bad_request
from tests.gateway.fake_fleet import MODEL, pipeline_model, plan
from tests.gateway.serving import CHAT, HELLO, RESPONSES

WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
OSLO = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CODE = 'print("é\\n")\n\t🚲'
RUN = {"type": "custom", "custom": {"name": "run"}}


def call_text(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_a_function_call_whole_and_streamed(gateway, fleet):
    fleet.say(call_text(**OSLO))
    [choice] = gateway.reply(CHAT, functions=[WEATHER])["choices"]
    message = {"role": "assistant", "content": None, "refusal": None, "function_call": OSLO}
    assert (choice["message"], choice["finish_reason"]) == (message, "function_call")

    choices = [chunk["choices"][0] for chunk in gateway.chunks(CHAT, functions=[WEATHER])]
    pieces = [each["delta"]["function_call"] for each in choices[:-1]]
    assert [piece["name"] for piece in pieces if "name" in piece] == ["weather"]
    assert "".join(piece["arguments"] for piece in pieces) == OSLO["arguments"]
    assert choices[-1]["finish_reason"] == "function_call"


@pytest.mark.parametrize(
    ("older", "newer"),
    [("auto", "auto"), ("none", "none"), ({"name": "weather"}, {"function": {"name": "weather"}})],
)
def test_functions_ask_the_same_as_tools_with_one_call(older, newer):
    def planned(*later, **fields):
        request = ChatRequest(messages=[*HELLO, *later], seed=1, **fields)
        [spec] = plan(pipeline_model(), request).specs
        grammar = spec.grammar and spec.grammar.source.replace("functions[0]", "tools[0].function")
        return spec.prompt_ids, grammar

    assert planned(
        {"role": "assistant", "content": None, "function_call": OSLO},
        {"role": "function", "name": "weather", "content": "Rain"},
        functions=[WEATHER],
        function_call=older,
    ) == planned(
        {"role": "assistant", "tool_calls": [{"id": "call_1", "function": OSLO}]},
        {"role": "tool", "name": "weather", "content": "Rain", "tool_call_id": "call_1"},
        tools=[{"function": WEATHER}],
        tool_choice=newer,
        parallel_tool_calls=False,
    )


def test_each_function_result_is_given_the_id_of_its_own_call():
    step = [{"role": "assistant", "function_call": OSLO}, {"role": "function", "content": None}]
    chat = ChatRequest(messages=step * 2).translate(max_depth=128).task.prompt
    call, result, next_call, next_result = chat.messages
    assert call.calls[0].id == result.call_id != next_call.calls[0].id == next_result.call_id


@pytest.mark.parametrize("is_ascii", [True, False])
def test_an_input_is_the_same_wherever_its_arguments_are_split(is_ascii):
    arguments = json.dumps({"input": CODE}, ensure_ascii=is_ascii)
    splits = [[arguments[:at], arguments[at:]] for at in range(len(arguments))]
    for pieces in [*splits, list(arguments)]:
        assert "".join(map(InputReader().feed, pieces)) == CODE


@pytest.mark.parametrize(
    ("regex", "pattern"),
    [("(?i)a|b", "^(?i:a|b)$"), (r"[)]\)(a)", r"^(?:[)]\)(a))$"), ("a)|(b", None)],
)
def test_a_regex_is_for_the_whole_input(gateway, fleet, regex, pattern):
    form = {"type": "grammar", "syntax": "regex", "definition": regex}
    tools = [{"type": "custom", "name": "run", "format": form}]
    if pattern is None:
        assert gateway.refusal(RESPONSES, tools=tools)["param"] == "tools[0].format.definition"
    else:
        gateway.reply(RESPONSES, tools=tools)
        assert f'"pattern":{json.dumps(pattern)}' in fleet.specs[0].grammar.source


def test_a_refused_grammar_is_blamed_on_its_tools_format(gateway, fleet):
    fleet.admission = bad_request("'x-lark' at tools[1].custom.format.properties.input is refused.")
    error = gateway.refusal(CHAT, tools=[{"function": WEATHER}, RUN])
    assert error["param"] == "tools[1].custom.format"


def test_a_custom_call_in_a_chat_whole_streamed_and_sent_back(gateway, fleet):
    said = call_text("run", json.dumps({"input": CODE}, ensure_ascii=False))
    fleet.say(said)
    tools = [{"type": "function", "function": WEATHER}, RUN]
    request = {"model": MODEL, "messages": HELLO, "tools": tools, "tool_choice": RUN, "n": 2}
    message = gateway.openai.chat.completions.create(**request).choices[1].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run", CODE)

    choices = [chunk["choices"][0] for chunk in gateway.chunks(CHAT, **request)]
    pieces = [p for c in choices if c["index"] for p in c["delta"].get("tool_calls", [])]
    assert (pieces[0]["type"], pieces[0]["custom"]["name"]) == ("custom", "run")
    assert "".join(piece["custom"]["input"] for piece in pieces) == CODE

    assert said in gateway.prompt(messages=[*HELLO, message.model_dump()], tools=tools)


def test_a_custom_call_in_a_response_whole_streamed_and_sent_back(gateway, fleet):
    said = call_text("run", json.dumps({"input": CODE}, ensure_ascii=False))
    fleet.say(said)
    form = {"type": "grammar", "syntax": "regex", "definition": "a|b"}
    tools = [{"type": "custom", "name": "run", "format": form}]
    reply = gateway.reply(RESPONSES, tools=tools, tool_choice={"type": "custom", "name": "run"})
    [item] = reply["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "run", CODE)
    assert reply["tools"] == tools

    events = gateway.chunks(RESPONSES, tools=tools)
    *deltas, done = [each for each in events if "custom_tool_call_input" in each["type"]]
    assert "".join(each["delta"] for each in deltas) == done["input"] == CODE

    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done"}
    gateway.reply(RESPONSES, tools=tools, input=[*HELLO, item, result])
    prompt = gateway.reply("/detokenize", tokens=fleet.specs[0].prompt_ids)["prompt"]
    assert "Done" in prompt.partition(said)[2]
