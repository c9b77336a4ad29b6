"""Anthropic's Messages API. `make test-clients` runs its SDK too."""

import json

import pytest
from msgspec.structs import replace

from stanchion_shared.dialects.known import HERMES
from stanchion_shared.errors import Problem, RequestError, unavailable
from tests.gateway.fake_fleet import QUIET, served_model, tokens_of
from tests.gateway.serving import CHAT, HELLO, MESSAGES
from tests.gateway.tool_templates import OPTIONAL_THINKING, TEMPLATES

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "clock", "description": "The time.", "input_schema": SCHEMA}]
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CACHED = {"cache_control": {"type": "ephemeral"}}
THINKS = {"type": "enabled", "budget_tokens": 100}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
CALL = {"type": "tool_use", "id": "call_1", "name": "clock", "input": {"city": "Oslo"}}
BUSY_TURN = "<think>Hm.</think>\n\nWait.", HERMES.render([("clock", '{"city": "Oslo"}')] * 2)


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def after_call(content, *beside, **fields):
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": content, **fields}
    return [*HELLO, turn("assistant", CALL), turn("user", result, *beside)]


def refusal(gateway, status=400, **fields):
    response = gateway.post(MESSAGES, **fields)
    assert (response.status_code, response.json()["type"]) == (status, "error")
    error = response.json()["error"]
    return error | error["details"]


def assembled(events):
    """As the SDK builds a message, and insisting on the events' order."""
    start, *rest, ending, stop = [event for event in events if event["type"] != "ping"]
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    blocks, block = [], None
    for event in rest:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [(field, piece)] = [pair for pair in event["delta"].items() if pair[0] != "type"]
            block[field] = block.get(field, "") + piece
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks, block = [*blocks, block], None
    assert block is None
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def without_ids(message):
    return message | {"id": "", "content": [block | {"id": ""} for block in message["content"]]}


def unlabelled(spec):
    """A grammar names the field that each of its schemas came from."""
    source = spec.grammar and spec.grammar.source.replace("function.parameters", "input_schema")
    return replace(spec, grammar=source)


def test_request_is_the_chat_it_amounts_to(gateway, fleet):
    common = {"seed": 3, "top_k": 5, "temperature": 0.5, "max_tokens": 9}
    call = {"id": "call_1", "function": {"name": "clock", "arguments": '{"city": "Oslo"}'}}
    chat = [{"role": "system", "content": "Be brief.\n\nBe kind."}, *HELLO]
    chat += [{"role": "assistant", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "call_1", "content": "noon"}, *HELLO]
    function = {"name": "clock", "description": "The time.", "parameters": SCHEMA}
    gateway.reply(CHAT, messages=chat, tools=[{"function": function}], **common)
    expected = unlabelled(fleet.specs[0])

    fields = {
        "system": [text("Be brief.", **CACHED), text("Be kind.")],
        "messages": after_call([text("noon")], text("Hi", **CACHED)),
        "tools": [TOOLS[0] | CACHED],
    }
    usage = gateway.reply(MESSAGES, **fields, **common, **CACHED)["usage"]

    assert unlabelled(fleet.specs[0]) == expected
    num_tokens = len(expected.prompt_ids)
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (num_tokens - 3, 3)
    assert gateway.reply(f"{MESSAGES}/count_tokens", **fields) == {"input_tokens": num_tokens}


@pytest.mark.parametrize(
    ("script", "kinds", "stop_reason"),
    [
        (["größer ", QUIET, "🚲"], ["text"], "end_turn"),
        ([], ["text"], "end_turn"),
        (["<think>Hm.</think>"], ["thinking"], "end_turn"),
        (BUSY_TURN, ["thinking", "text", "tool_use", "tool_use"], "tool_use"),
    ],
)
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_stream_adds_up_to_the_whole_reply(gateway, fleet, script, kinds, stop_reason, display):
    fleet.served = served_model(OPTIONAL_THINKING)
    fleet.say(*script)
    fields = {"tools": TOOLS, "thinking": THINKS | {"display": display}}
    reply = gateway.reply(MESSAGES, **fields)
    assert [block["type"] for block in reply["content"]] == kinds
    assert reply["stop_reason"] == stop_reason
    assert without_ids(assembled(gateway.chunks(MESSAGES, **fields))) == without_ids(reply)


def test_events_are_named_and_quiet_is_a_ping(gateway, fleet):
    fleet.say(QUIET, "Hello")
    response = gateway.post(MESSAGES, stream=True)
    assert response.text.startswith('event: ping\ndata: {"type":"ping"}\n\nevent: message_start\n')
    assert f'"id":"{response.headers["request-id"]}"' in response.text


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hm."), ("omitted", "")])
def test_thinking_that_is_sent_back_reaches_the_prompt(gateway, fleet, display, shown):
    fleet.served = served_model(TEMPLATES["xml"])
    fleet.say("<think>\nHm.\n</think>\n\nYes.")
    content = gateway.reply(MESSAGES, thinking={"type": "adaptive", "display": display})["content"]
    assert content[0]["thinking"] == shown

    gateway.reply(MESSAGES, messages=[*HELLO, turn("assistant", *content), *HELLO])
    assert "<think>\nHm.\n</think>\n\nYes." in gateway.last_prompt()


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_the_model_thinks_only_when_asked_to(gateway, fleet, fields, thinks):
    fleet.served = served_model(OPTIONAL_THINKING)
    gateway.reply(MESSAGES, **fields)
    assert gateway.last_prompt().endswith("</think>\n\n") != thinks


def test_thinking_has_its_budget_and_effort(gateway, fleet):
    fleet.served = served_model("{{ reasoning_effort }}" + OPTIONAL_THINKING)
    gateway.reply(MESSAGES, thinking=THINKS, output_config={"effort": "max"})
    assert fleet.specs[0].thinking_budget.num_tokens == 100
    assert gateway.last_prompt().startswith("high")


@pytest.mark.parametrize(
    "system",
    [
        [text("x-anthropic-billing-header: cc_version=2.1; cch=81a2c;"), text("Be brief.")],
        "x-anthropic-billing-header: cch=00f3e;\nBe brief.",
    ],
)
def test_the_billing_block_is_no_part_of_the_prompt(gateway, system):
    gateway.reply(MESSAGES, system=system)
    brief = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert gateway.last_prompt() == gateway.prompt(messages=brief)


def test_a_prefilled_turn_is_continued(gateway, fleet):
    fleet.say(" is 4.")
    reply = gateway.reply(MESSAGES, messages=[*HELLO, turn("assistant", text("The sum"))])
    assert gateway.last_prompt().endswith("assistant\nThe sum")
    assert reply["content"] == [text(" is 4.")]

    gateway.reply(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": ""}])
    assert gateway.last_prompt() == gateway.prompt()


def test_an_answer_says_what_ended_it(gateway, fleet):
    def ending(**fields):
        reply = gateway.reply(MESSAGES, **fields)
        return reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]

    assert ending(stop_sequences=["x", " there"]) == ("Hello", "stop_sequence", " there")
    assert ending(max_tokens=1) == ("Hello", "max_tokens", None)
    assert ending(max_tokens=0) == ("", "max_tokens", None)
    fleet.served = served_model(context_length=len(fleet.specs[0].prompt_ids) + 1)
    assert ending() == ("Hello", "model_context_window_exceeded", None)


@pytest.mark.parametrize(
    ("arguments", "expected"), [("", {}), ('{"city": "Oslo", "zone": "Eur', {"city": "Oslo"})]
)
def test_a_call_that_is_cut_short_says_so(gateway, fleet, arguments, expected):
    fleet.say(start := f'<tool_call>\n{{"name": "clock", "arguments": {arguments}', "ope")
    reply = gateway.reply(MESSAGES, tools=TOOLS, max_tokens=len(tokens_of(start)))
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", expected)


@pytest.mark.parametrize(
    ("choice", "of_chat"),
    [
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "none"}, {"tool_choice": "none"}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"parallel_tool_calls": False}),
        ({"type": "tool", "name": "b"}, {"tool_choice": {"function": {"name": "b"}}}),
    ],
)
def test_tool_choice_is_enforced_as_a_chats_is(gateway, fleet, choice, of_chat):
    gateway.reply(CHAT, tools=[{"function": {"name": name}} for name in "ab"], **of_chat)
    expected = unlabelled(fleet.specs[0]).grammar
    gateway.reply(MESSAGES, tools=[{"name": name} for name in "ab"], tool_choice=choice)
    assert unlabelled(fleet.specs[0]).grammar == expected


def test_a_format_is_enforced_and_checked(gateway, fleet):
    form = {"type": "json_schema", "schema": SCHEMA}
    gateway.reply(MESSAGES, output_format=form)
    assert json.loads(fleet.specs[0].grammar.source) == SCHEMA
    fleet.violation = "it is wrong"
    error = refusal(gateway, 500, output_config={"format": form})
    assert (error["type"], error["param"]) == ("api_error", "output_config.format")


def test_text_reaches_the_prompt_from_every_block_that_has_some(gateway):
    plain = {"type": "document", "title": "one", "source": {"type": "text", "data": "two"}}
    parts = {"type": "document", "source": {"type": "content", "content": [text("three")]}}
    found = {"type": "search_result", "title": "four", "source": "five", "content": [text("six")]}
    loaded = {"type": "tool_reference", "tool_name": "seven"}
    messages = after_call([plain, parts, found, loaded], is_error=True)
    gateway.reply(MESSAGES, messages=messages)
    assert "Error: one\ntwo\nthree\nfour\nfive\nsix\nThe tool seven is" in gateway.last_prompt()


def test_system_turns_may_lapse_and_change_the_tools(gateway, fleet):
    added = {"type": "tool_addition", "tool": {"definition": {"name": "alarm"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "clock"}}
    once = {"clear_at": "next_user_message"}
    messages = [*HELLO, turn("system", text("Old."), **once), turn("assistant", text("Yes."))]
    messages += [*HELLO, turn("system", added, removed), turn("system", text("New."), **once)]
    messages += [{"role": "system", "output_config": {"effort": "low"}}]
    gateway.reply(MESSAGES, messages=messages, tools=TOOLS)

    prompt, grammar = gateway.last_prompt(), fleet.specs[0].grammar.source
    assert ("Old." in prompt, "New." in prompt) == (False, True)
    assert ("clock" in grammar, "alarm" in grammar) == (False, True)


HOSTED_TURN = turn(
    "assistant",
    {"type": "redacted_thinking", "data": "abc"},
    {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "content": {"error_code": "unavailable"}},
    {"type": "thinking", "thinking": "", "signature": "another provider's"},
    text("Found."),
)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [SEARCH]}, "web_search_20250305"),
        ({"tools": [{"type": "mcp_toolset", "mcp_server_name": "a"}]}, "mcp_toolset"),
        ({"context_management": {"edits": [{"keep": "all"}]}}, "context_management"),
        ({"messages": after_call([IMAGE])}, "image"),
        ({"messages": after_call("See below.", IMAGE | {"type": "document"})}, "document"),
        ({"messages": [turn("user", IMAGE), *HELLO]}, "image"),
        ({"messages": [*HELLO, HOSTED_TURN, *HELLO]}, "web_search_tool_result"),
    ],
)
def test_what_the_model_cannot_use_is_left_out_with_a_warning(gateway, fields, named):
    for path in (MESSAGES, f"{MESSAGES}/count_tokens"):
        response = gateway.post(path, **{"messages": HELLO} | fields)
        assert response.status_code == 200
        assert named in response.headers["x-stanchion-warning"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [turn("user", {"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [turn("user", text("What is this?"), IMAGE)]}, "messages[0].content[1]"),
        ({"messages": [turn("user", CALL)]}, "messages[0].content[0].type"),
        ({"messages": [*HELLO, turn("assistant", CALL)]}, "messages"),
        ({"messages": [turn("assistant")]}, "messages"),
        ({"messages": after_call("a", tool_use_id=None)}, "messages[2].content[0].tool_use_id"),
        ({"tools": [{"function": {"name": "a"}}]}, "tools[0].name"),
        (
            {"tools": [SEARCH, {"name": "a", "input_schema": {"type": "string"}}]},
            "tools[1].input_schema",
        ),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"stop_sequences": ["a" * 2000]}, "stop_sequences"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"n": 2}, "n"),
    ],
)
def test_bad_value_is_refused_by_name(gateway, fields, param):
    error = refusal(gateway, stream=True, **fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


def test_a_thread_is_lost_at_once_so_that_its_client_sends_it_all(gateway):
    first = gateway.reply(MESSAGES, thread={"type": "create"})
    thread = {"type": "continue", "previous_message_id": first["id"]}
    assert refusal(gateway, 404, thread=thread, messages=[])["error_code"] == "thread_not_found"


def test_errors_have_anthropics_shape(gateway, fleet):
    assert refusal(gateway, 404, model="other")["type"] == "not_found_error"
    stray = gateway.post(f"/v1{MESSAGES}", headers={"anthropic-version": "2023-06-01"}).json()
    assert (stray["type"], stray["error"]["type"]) == ("error", "not_found_error")
    long = refusal(gateway, system="word " * 9000)["message"]
    assert "prompt is too long: 9016 tokens > 8191 maximum" in long

    fleet.say("Hello", unavailable("No worker.", code="queue_timeout"))
    last = gateway.chunks(MESSAGES)[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
    fleet.admission = RequestError(Problem(429, "queue_full", "Full."))
    assert refusal(gateway, 429)["type"] == "rate_limit_error"
