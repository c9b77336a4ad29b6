"""Every way of asking for a constraint, and what the gateway then guarantees."""

import json

import pytest

from stanchion_shared.errors import bad_request
from stanchion_shared.wire.sequences import GrammarSpec
from tests.gateway.fake_fleet import served_model, tokens_of
from tests.gateway.serving import CHAT, COMPLETIONS, HELLO
from tests.gateway.tool_templates import OPTIONAL_THINKING

SCHEMA = {"type": "object", "properties": {"z": {"const": None}, "a": {"type": "string"}}}
SOURCE = json.dumps(SCHEMA, separators=(",", ":"))
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
TAG = {"type": "structural_tag", "format": {"type": "any_text"}}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("fields", "kind", "source"),
    [
        ({"response_format": FORMAT}, "json_schema", SOURCE),
        ({"structured_outputs": {"json": SCHEMA}}, "json_schema", SOURCE),
        ({"guided_json": json.dumps(SCHEMA)}, "json_schema", SOURCE),
        (
            {"guided_json": SCHEMA, "response_format": {"type": "json_object"}},
            "json_schema",
            SOURCE,
        ),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "json_schema", SOURCE),
        ({"guided_json": {}}, "json_schema", "{}"),
        ({"guided_json": False}, "json_schema", "false"),
        ({"response_format": {"type": "json_object"}}, "json_object", ""),
        ({"structured_outputs": {"json_object": True}}, "json_object", ""),
        ({"structured_outputs": {"regex": "a|b"}}, "regex", "a|b"),
        ({"guided_regex": "a|b"}, "regex", "a|b"),
        ({"structured_outputs": {"choice": ["a", "é"]}}, "choice", '["a","é"]'),
        ({"guided_choice": ["a"]}, "choice", '["a"]'),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "ebnf", 'root ::= "a"'),
        ({"guided_grammar": 'root ::= "a"'}, "ebnf", 'root ::= "a"'),
        ({"json_schema": SCHEMA}, "json_schema", SOURCE),
        ({"json_schema": json.dumps(SCHEMA), "grammar": ""}, "json_schema", SOURCE),
        ({"json_schema": FORMAT["json_schema"]}, "json_schema", SOURCE),
        ({"guided_json": FORMAT["json_schema"]}, "json_schema", SOURCE),
        ({"regex": "a|b"}, "regex", "a|b"),
        ({"grammar": 'root ::= "a"'}, "ebnf", 'root ::= "a"'),
        ({"ebnf": 'root ::= "a"'}, "ebnf", 'root ::= "a"'),
        ({"response_format": TAG}, "structural_tag", json.dumps(TAG, separators=(",", ":"))),
    ],
)
def test_each_spelling_becomes_its_grammar(gateway, fleet, path, fields, kind, source):
    gateway.reply(path, **fields)
    assert fleet.specs[0].grammar == GrammarSpec(kind, source)


def test_refused_grammar_names_the_field_it_came_from(gateway, fleet):
    fleet.admission = bad_request("uniqueItems cannot be enforced.")
    assert gateway.refusal(CHAT, response_format=FORMAT)["param"] == "response_format"
    assert gateway.refusal(CHAT, guided_regex="(")["param"] == "guided_regex"


@pytest.mark.parametrize("end", [2, None], ids=["with eos", "without"])
def test_no_stop_ends_or_shortens_a_constrained_answer(gateway, fleet, end):
    fleet.say('{"a": "b"}', end=end)
    fields = {"stop": ['"'], "stop_token_ids": tokens_of('"}'), "skip_special_tokens": False}

    choice = gateway.reply(CHAT, response_format=FORMAT, **fields)["choices"][0]

    assert (choice["message"]["content"], choice["finish_reason"]) == ('{"a": "b"}', "stop")
    assert fleet.checked == [(GrammarSpec("json_schema", SOURCE), '{"a": "b"}')]


def test_answer_that_violates_its_schema_is_an_error_and_never_a_stop(gateway, fleet):
    fleet.violation = "1 is not a string"
    assert "1 is not a string" in gateway.refusal(CHAT, 500, response_format=FORMAT)["message"]

    *chunks, last = gateway.chunks(CHAT, response_format=FORMAT)
    assert last["error"]["code"] == "schema_violation"
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}


def test_answer_cut_short_is_not_checked(gateway, fleet):
    reply = gateway.reply(CHAT, response_format=FORMAT, max_tokens=1)
    assert (reply["choices"][0]["finish_reason"], fleet.checked) == ("length", [])


def test_choice_that_cannot_fit_max_tokens_is_warned_of(gateway):
    choices = ["yes", "most certainly not"]
    response = gateway.post(CHAT, guided_choice=choices, max_tokens=1)
    assert "guided_choice[1] takes 3 tokens" in response.headers["x-stanchion-warning"]
    assert "x-stanchion-warning" not in gateway.post(CHAT, guided_choice=choices).headers


@pytest.mark.parametrize("stream", [False, True])
def test_keywords_that_a_tool_lost_are_warned_of_in_one_line_of_ascii(gateway, fleet, stream):
    fleet.dropped = ("'pattern' at 東\n cannot be enforced.", *["'not' at $ is odd."] * 9)
    warning = gateway.post(CHAT, stream=stream).headers["x-stanchion-warning"]
    assert warning.startswith(r"Ignored: 'pattern' at \u6771\n cannot be enforced. Ignored: 'not'")
    assert warning.endswith("Ignored: 2 more.")


def continued(start):
    messages = [*HELLO, {"role": "assistant", "content": start}]
    return {"messages": messages, "continue_final_message": True}


@pytest.mark.parametrize(
    ("start", "read"),
    [
        ('{"z": null, "a":', '{"z": null, "a":'),
        ('{\n  "z" : null,\n  "a": "b,  c:', '{"z": null, "a": "b,  c:'),
        ('{"z":null,"a":"\\"  \\', '{"z": null, "a": "\\"  \\'),
        ('{"n": 1 2', '{"n": 1 2'),
        ('{"z": null \n, "b": true ', '{"z": null, "b": true'),
    ],
)
def test_continued_json_is_given_to_the_grammar_and_checked_whole(gateway, fleet, start, read):
    fleet.say('"}')
    reply = gateway.reply(CHAT, response_format=FORMAT, **continued(start))

    assert reply["choices"][0]["message"]["content"] == '"}'
    assert fleet.specs[0].answer_start == read
    assert [text for _, text in fleet.checked] == [start + '"}']


def test_continued_text_is_given_to_other_grammars_as_it_is(gateway, fleet):
    gateway.reply(CHAT, guided_regex=".*", **continued("a,b  :c"))
    assert fleet.specs[0].answer_start == "a,b  :c"


@pytest.mark.parametrize(
    ("start", "rest", "reasoning", "content"),
    [
        ("<think>Hm", "m.</think>\n\n{}", "m.", "{}"),
        ("<think>Hm.</think>\n\n{", "}", None, "}"),
    ],
)
def test_continued_thinking_is_no_part_of_the_json(gateway, fleet, start, rest, reasoning, content):
    fleet.served = served_model(OPTIONAL_THINKING)
    fleet.say(rest)
    reply = gateway.reply(CHAT, response_format=FORMAT, **continued(start))

    message = reply["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)
    assert [text for _, text in fleet.checked] == ["{}"]


def test_a_thinking_tag_within_continued_json_is_text(gateway, fleet):
    fleet.served, start = served_model(OPTIONAL_THINKING), '{"a": "end it with </think> and'
    gateway.reply(CHAT, response_format=FORMAT, **continued(start))
    assert fleet.specs[0].answer_start == start
