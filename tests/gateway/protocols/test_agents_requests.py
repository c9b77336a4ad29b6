"""What agents send to /v1/responses on every turn: grouped and hosted tools, hints, images."""

import re

import pytest

from stanchion_shared.dialects.known import HERMES
from tests.gateway.fake_fleet import served_model
from tests.gateway.serving import CHAT, HELLO, RESPONSES
from tests.gateway.tool_templates import TEMPLATES
from tests.harness import reference_data

READ = {"type": "function", "name": "read", "description": "Reads."}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ]}
WEB = {"type": "web_search", "external_web_access": False}
FIND = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
CALL = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "a", "output": "done"}
IMAGE = {"type": "input_image", "image_url": "data:,"}
SHOWN = {"role": "user", "content": [IMAGE]}
SEARCHED = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}}


def test_a_grouped_tool_is_flat_for_the_model_and_grouped_for_the_client(gateway, fleet):
    patch = {"type": "custom", "name": "patch"}
    tools = [READ, FILES | {"tools": [READ, patch]}]
    calls = [("read", "{}"), ("files__read", "{}"), ("files__patch", '{"input": "a\\nb"}')]
    fleet.say(written := HERMES.render(calls))
    output = gateway.reply(RESPONSES, tools=tools)["output"]

    assert [(item["type"], item.get("namespace"), item["name"]) for item in output] == [
        ("function_call", None, "read"),
        ("function_call", "files", "read"),
        ("custom_tool_call", "files", "patch"),
    ]
    assert gateway.last_prompt().count("On disk.") == 1
    gateway.reply(RESPONSES, tools=tools, input=[*HELLO, *output, RESULT])
    assert written in gateway.last_prompt()


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "read"},
        {"type": "function", "name": "files.read"},
        {"type": "function", "name": "read", "namespace": "files"},
        {"type": "allowed_tools", "tools": [WEB, {"type": "namespace", "name": "files"}]},
    ],
)
def test_a_grouped_tool_can_be_chosen(gateway, fleet, choice):
    gateway.reply(RESPONSES, tools=[FILES, READ | {"name": "other"}, WEB], tool_choice=choice)
    grammar = fleet.specs[0].grammar.source
    assert ("files__read" in grammar, "other" in grammar) == (True, False)


def test_an_error_names_a_grouped_tools_own_field(gateway):
    wrong = READ | {"parameters": {"type": "string"}}
    error = gateway.refusal(RESPONSES, tools=[WEB, FILES | {"tools": [wrong]}])
    assert error["param"] == "tools[1].tools[0].parameters"


def test_tools_that_the_client_finds_can_be_called(gateway, fleet):
    fleet.say(HERMES.render([("tool_search", '{"query": "files"}')]))
    [search] = gateway.chunks(RESPONSES, tools=[FIND])[-1]["response"]["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "files"})

    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [FILES]}
    fleet.say(HERMES.render([("files__read", "{}")]))
    [call] = gateway.reply(RESPONSES, tools=[FIND], input=[*HELLO, *[search, found] * 2])["output"]
    assert (call["namespace"], call["name"]) == ("files", "read")


def test_text_after_a_call_does_not_part_it_from_its_result(gateway):
    text = {"role": "assistant", "content": "Wait."}
    gateway.reply(RESPONSES, input=[*HELLO, text, CALL, RESULT])
    expected = gateway.last_prompt()
    gateway.reply(RESPONSES, input=[*HELLO, CALL, text, RESULT])
    assert gateway.last_prompt() == expected


def test_a_format_in_a_configuration_update_is_not_dropped(gateway):
    update = {"type": "configuration_update", "text": {"format": {"type": "json_object"}}}
    assert gateway.refusal(RESPONSES, input=[*HELLO, update])["param"] == "input[1]"


def test_thinking_comes_back_in_encrypted_content_alone(gateway, fleet):
    fleet.served = served_model(TEMPLATES["xml"])
    fleet.say(written := "<think>\nHm.\n</think>\n\nYes.")
    thought, answer = gateway.reply(RESPONSES, include=["reasoning.encrypted_content"])["output"]
    gateway.reply(RESPONSES, input=[*HELLO, thought | {"content": None}, answer, *HELLO])
    assert written in gateway.last_prompt()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [WEB]}, "web_search"),
        ({"tools": [{"type": "tool_search"}]}, "tool_search"),
        ({"tools": [{"type": "mcp", "server_label": "a", "server_url": "b"}]}, "mcp"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"input": [SEARCHED, *HELLO]}, "web_search_call"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}, *HELLO]}, "compaction"),
    ],
)
def test_an_offer_or_hint_changes_nothing_but_the_warning(gateway, fleet, fields, named, stream):
    gateway.reply(RESPONSES, seed=1)
    expected = fleet.specs
    response = gateway.post(RESPONSES, seed=1, stream=stream, **fields)
    assert (response.status_code, fleet.specs is expected, fleet.specs) == (200, False, expected)
    assert named in response.headers["x-stanchion-warning"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"input": [*HELLO, CALL, RESULT | {"output": [IMAGE]}]}),
        (RESPONSES, {"input": [*HELLO, CALL, RESULT, SHOWN]}),
        (RESPONSES, {"input": [*HELLO, CALL, CALL, RESULT, RESULT, SHOWN, SHOWN]}),
        (RESPONSES, {"input": [SHOWN, *HELLO]}),
        (CHAT, {"messages": [*HELLO, {"role": "tool", "content": [IMAGE]}], "verbosity": "low"}),
        (CHAT, {"messages": [*HELLO, {"role": "tool", "content": "See below."}, SHOWN]}),
    ],
)
def test_the_model_is_told_of_an_image_that_it_cannot_read(gateway, path, fields):
    assert "input_image" in gateway.post(path, **fields).headers["x-stanchion-warning"]
    assert "input_image was left out" in gateway.last_prompt()


def test_an_effort_that_the_template_refuses_is_left_out(gateway, fleet):
    fleet.served = served_model(
        "{% if reasoning_effort is defined and reasoning_effort != 'high' %}"
        "{{ raise_exception('no such effort') }}{% endif %}{{ enable_thinking }}"
        + TEMPLATES["generic"]
    )
    response = gateway.post(RESPONSES, reasoning={"effort": "medium"})
    assert "effort 'medium'" in response.headers["x-stanchion-warning"]
    assert gateway.last_prompt().startswith("True")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEB, READ], "tool_choice": {"type": "web_search"}},
        {"tools": [WEB], "tool_choice": "required"},
        {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [WEB]}},
    ],
)
def test_forcing_a_hosted_tool_is_refused(gateway, fields):
    error = gateway.refusal(RESPONSES, **fields)
    assert (error["param"], error["code"]) == ("tool_choice", "unsupported_parameter")
    assert "web_search" in error["message"]


def published(name):
    return served_model(reference_data.require(f"chat-templates/{name}.jinja").read_text())


def say(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize(
    "name",
    [
        "google-gemma-2-2b-it",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_a_template_that_wants_turns_to_alternate_takes_an_agents(gateway, fleet, name):
    fleet.served = published(name)
    items = [say("developer", "zero"), say("user", "one"), say("user", "two")]
    items += [
        say("assistant", "three"),
        say("assistant", "four"),
        say("user", "five"),
        CALL,
        RESULT,
    ]
    items += [say("developer", "six"), say("user", "seven")]
    gateway.reply(RESPONSES, input=items, tools=[READ])

    prompt = gateway.last_prompt()
    assert re.search("one.*two.*three.*four.*five.*done.*six.*seven", prompt, re.DOTALL)
    assert "zero" in prompt


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "deepseek-ai-DeepSeek-V3.2", "GLM-4.6"]
)
def test_a_reminder_changes_nothing_before_it(gateway, fleet, name):
    fleet.served = published(name)
    step = [{"type": "reasoning", "content": "Hm."}, CALL, RESULT]
    fields = {"tools": [READ], "reasoning": {"effort": "high"}}
    gateway.reply(RESPONSES, input=[*HELLO, *step], **fields)
    before = gateway.last_prompt()
    gateway.reply(RESPONSES, input=[*HELLO, *step, *step, say("developer", "Remember.")], **fields)
    assert gateway.last_prompt().startswith(before)
    assert "Remember." in gateway.last_prompt()
