"""Whatever way a template writes calls, a model is held to that way and understood in it."""

import json
import random
from functools import cache

import jsonschema
import pytest

from stanchion_gateway.dialects.parser import AnswerParser
from stanchion_gateway.settings import GatewaySettings
from stanchion_grammar.refusal import GrammarError
from stanchion_shared.errors import RequestError
from tests.gateway.dialects.speaking import EOS, QUESTION, Speaker, tool
from tests.gateway.tool_templates import TEMPLATES, template

every_family = pytest.mark.parametrize("family", [name for name in TEMPLATES if name != "generic"])
SCHEMAS = {
    "run": {
        "code": {"type": "string"},
        "count": {"type": "integer", "maximum": 9},
        "flag": {"type": "boolean"},
        "items": {"type": "array", "items": {"enum": ["it's", 'a "b"', 1, None]}, "maxItems": 3},
        "more": {"type": "object", "additionalProperties": {"type": "string"}},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{3}$"}, {"type": "null"}]},
    },
    "run_all": {"size": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 100}]}},
}
TOOLS = [tool(name, properties) for name, properties in SCHEMAS.items()]
ARGUMENTS = {
    "code": '  if a < b:\n\tprint("it\'s 東京\\n") # </a> }]\n',
    "count": -3,
    "flag": False,
    "items": ["it's", 'a "b"', None],
    "more": {"k": "[1, 'é']"},
    "zip": "123",
}


@cache
def speaker_of(family, has_specials=True):
    return Speaker(TEMPLATES[family], has_specials=has_specials)


def turn(calls, content="", reasoning="", ids=("abcdefgh1", "abcdefgh2")):
    written = [
        {"id": id_, "function": {"name": name, "arguments": json.dumps(each, ensure_ascii=False)}}
        for (name, each), id_ in zip(calls, ids, strict=False)
    ]
    return {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": written}


def written(speaker, *arguments, **options):
    """A turn as the template itself writes it."""
    whole = speaker.prompt([QUESTION, turn(*arguments, **options)], tools=TOOLS)
    return whole.removeprefix(speaker.prompt(tools=TOOLS)).partition(EOS)[0]


@every_family
@pytest.mark.parametrize("has_specials", [True, False], ids=["tokens", "text"])
def test_turn_is_read_and_renders_again_to_the_tokens_that_were_written(family, has_specials):
    speaker = speaker_of(family, has_specials)
    assert speaker.dialect.origin == "the chat template"
    calls = [("run", ARGUMENTS), ("run_all", {})][: 1 + speaker.dialect.calls.allows_several]
    content = "" if family == "channels" else "One moment."
    reasoning = "Hm." if speaker.dialect.reasoning else ""
    text = written(speaker, calls, content, reasoning)

    assert speaker.say(text, tools=TOOLS) == (reasoning, content, calls)

    sent_back = turn(calls, content, reasoning, speaker.call_ids)
    results = [{"role": "tool", "tool_call_id": id_, "content": "1"} for id_ in speaker.call_ids]
    cached = speaker.plan(tools=TOOLS).specs[0].prompt_ids + speaker.encode(text)
    next_ids = speaker.plan([QUESTION, sent_back, *results], tools=TOOLS).specs[0].prompt_ids
    assert next_ids[: len(cached)] == cached


@every_family
def test_call_must_fit_an_offered_tool(family):
    speaker = speaker_of(family)
    for arguments in ({"count": 10}, {"flag": "yes"}, {"zip": "12"}, {"other": 1}, {"items": [2]}):
        assert not speaker.allows(written(speaker, [("run", arguments)]), tools=TOOLS), arguments
    unknown = written(speaker, [("walk", {})])
    if family == "python":  # whose bare bracket begins no call without a tool's name
        assert speaker.say(unknown, tools=TOOLS) == ("", unknown, [])
    else:
        assert not speaker.allows(unknown, tools=TOOLS)


@pytest.mark.slow
@every_family
def test_random_walks_of_the_grammar_parse_into_valid_calls(family):
    speaker, rng = speaker_of(family), random.Random(7)
    planned = speaker.plan(tools=TOOLS, tool_choice="required")
    pieces = speaker.model.codec.vocabulary.token_bytes
    endings = [
        "</parameter>",
        "</value>",
        "</arg>",
        "</think>",
        "<|end|>",
        '<|"|>',
        '"',
        "'",
        "]",
        "}",
    ]
    for _ in range(4):
        matcher, token_ids, new_ids = speaker.matcher(planned), [], []
        while speaker.assets.eos_token_ids[0] not in (allowed := speaker.allowed(matcher, new_ids)):
            ends = [i for i in allowed if pieces[i].decode(errors="ignore") in endings]
            choices = (
                ends if ends and rng.random() < 0.4 else [i for i in allowed if pieces[i] < b"\x80"]
            )
            new_ids = [int(rng.choice(choices or allowed))]
            token_ids += new_ids
        _, content, calls = speaker.hear(planned, token_ids)
        assert calls
        assert not content
        for name, arguments in calls:
            jsonschema.validate(arguments, {"properties": SCHEMAS[name]})


@every_family
def test_mask_is_dense_in_free_text_and_sparse_after_a_call(family):
    """Which is how a worker tells where `min_tokens` and the request's stop tokens apply."""
    speaker = speaker_of(family)
    planned = speaker.plan(tools=TOOLS)
    for text, is_dense in [
        (written(speaker, [], "Hi"), True),
        (written(speaker, [("run", {})]), False),
    ]:
        allowed = speaker.allowed(speaker.matcher(planned), speaker.encode(text))
        assert speaker.assets.eos_token_ids[0] in allowed
        assert (len(allowed) >= speaker.assets.vocab_size / 2) == is_dense


@every_family
def test_call_cut_anywhere_leaks_no_syntax(family):
    speaker = speaker_of(family)
    layout = speaker.plan(tools=TOOLS, tool_choice="required").layout
    text, whole = written(speaker, [("run", ARGUMENTS | {"zip": None})]), None
    for end in range(len(text), 0, -1):
        pieces = AnswerParser(layout).feed(text[:end], is_last=True)
        assert pieces.content == ""
        arguments = "".join(piece.arguments for piece in pieces.calls)
        whole = whole or arguments
        assert whole.startswith(arguments)


def test_continued_call_is_read_from_its_start_unless_it_is_very_long():
    speaker = speaker_of("python")
    fields = {"tools": TOOLS, "continue_final_message": True}
    planned = speaker.plan([QUESTION, turn([], '[run(code="' + "a" * 3000)], **fields)
    assert speaker.hear(planned, speaker.encode('b")]'))[2] == [("run", {"code": "a" * 3000 + "b"})]
    with pytest.raises(RequestError, match="characters of calls"):
        speaker.plan([QUESTION, turn([], '[run(code="' + "a" * 3000)], n=20, **fields)


@every_family
def test_json_answer_and_calls_are_told_apart(family):
    speaker = speaker_of(family)
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    answer = '{"name": "run", "parameters": {}}'
    start = "".join(speaker.dialect.content.starts[:1])
    assert speaker.say(start + answer, **fields) == ("", answer, [])
    call = "<|python_tag|>" * (family == "llama3") + written(speaker, [("run", {})])
    assert speaker.say(call, **fields) == ("", "", [("run", {})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "\n x \n", "\n x \n"),
        ({"type": "string"}, "", ""),
        ({"type": "string", "maxLength": 3}, "a<b", "a<b"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({}, "[1, {}]", [1, {}]),
        ({}, "[INFO] 1", "[INFO] 1"),
        (SCHEMAS["run_all"]["size"], "100", 100),
        (SCHEMAS["run_all"]["size"], "99 MB", "99 MB"),
    ],
)
def test_bare_value_gets_the_schemas_type(schema, text, value):
    tools = [tool("f", {"x": schema}, **{"$defs": {"code": {"type": "string"}}})]
    call = (
        f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert speaker_of("xml").say(call, tools=tools) == ("", "", [("f", {"x": value})])


@pytest.mark.parametrize("family", ["xml", "xml_with_types", "braces"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (2, 5), (1, 70)])
def test_bare_string_keeps_to_its_length(family, low, high):
    speaker = speaker_of(family)
    tools = [tool("run", {"code": {"type": "string", "minLength": low, "maxLength": high}})]
    for length in {0, max(low - 1, 0), low, high, high + 1}:
        text = written(speaker, [("run", {"code": ("<é\n" * 30)[:length]})])
        assert speaker.allows(text, tools=tools) == (low <= length <= high), length


@pytest.mark.parametrize("family", ["xml", "xml_with_cdata", "braces"])
@pytest.mark.parametrize("limit", [5, 70])
def test_neighbouring_bare_strings_each_keep_to_a_limit_that_they_share(family, limit):
    speaker, schema = speaker_of(family), {"type": "string", "maxLength": limit}
    tools = [tool("run", {"code": schema, "zip": schema}), tool("run_all", {"code": schema})]
    for first, second in [(limit, limit), (limit + 1, 0), (0, limit + 1), (limit, limit + 1)]:
        arguments = {"code": ("\n</" * limit)[:first], "zip": ("<|" * limit)[:second]}
        text = written(speaker, [("run", arguments)] * 2)
        assert speaker.allows(text, tools=tools) == (max(first, second) <= limit)


def test_strict_tool_is_refused_if_a_repeated_argument_could_meet_its_least_count():
    strict = tool("f", {"a": {"type": "null"}, "b": {"type": "null"}}, minProperties=2)
    strict["function"]["strict"] = True
    with pytest.raises(GrammarError, match=r"'minProperties' .* in this model's calls"):
        speaker_of("xml").allows("", tools=[strict])


def test_bare_string_may_not_look_like_a_number_that_the_schema_forbids():
    speaker = speaker_of("xml")
    assert not speaker.allows(written(speaker, [("run_all", {"size": "99"})]), tools=TOOLS)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("python", "[run(count=1, flag=true, count=2)]"),
        ("braces", "<|call>run{count:1,flag:true,count:2}<call|>"),
    ],
)
def test_first_value_of_a_repeated_argument_stands(family, text):
    assert speaker_of(family).say(text, tools=TOOLS)[2] == [("run", {"count": 1, "flag": True})]


def test_strict_tool_is_refused_if_the_notation_cannot_hold_its_key():
    strict = tool("f", {"a=b": {"type": "string"}}, required=["a=b"])
    strict["function"]["strict"] = True
    with pytest.raises(GrammarError, match="this model's calls cannot hold"):
        speaker_of("python").allows("", tools=[strict])


@pytest.mark.parametrize("family", ["id_first", "id_last"])
def test_models_id_is_kept_unless_it_is_taken(family):
    speaker = speaker_of(family)
    text = written(speaker, [("run", {})] * 2, ids=["abcdefgh1"] * 2)
    speaker.say(text, tools=TOOLS)
    assert speaker.call_ids[0] == "abcdefgh1" != speaker.call_ids[1]
    result = {"role": "tool", "tool_call_id": "abcdefgh1", "content": "1"}
    speaker.say(text, tools=TOOLS, messages=[QUESTION, turn([("run", {})]), result])
    assert "abcdefgh1" not in speaker.call_ids


def test_channels_are_read_as_gpt_oss_really_writes_them():
    speaker = speaker_of("channels")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"count": 1}'
    notice = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    calls = [("run", {"count": 1})]
    assert speaker.say(thought + call, tools=TOOLS) == ("Hm.", "", calls)
    assert speaker.say(thought + notice + call, tools=TOOLS) == ("Hm.", "On it.", calls)
    assert speaker.say(f"{thought}<|channel|>final<|message|>Hi") == ("Hm.", "Hi", [])
    assert speaker.say(f"{thought}<|channel|>final<|message|>a", guided_regex="a") == (
        "Hm.",
        "a",
        [],
    )


def test_thinking_and_calls_go_back_into_the_content_as_smollm3_writes_them():
    speaker = Speaker(
        '{% if tools %}{{ tools }} <tool_call>{name, "arguments"}</tool_call>{% endif %}'
        "{% for m in messages %}({{ m.role }}){{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}(assistant)"
        "{% if enable_thinking is false %}<think>\n\n</think>{{ '\n' }}{% endif %}{% endif %}"
    )
    call = '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>'
    text = f"<think>\nHm.\n</think>\n\n{call}"
    assert speaker.say(text, tools=TOOLS) == ("Hm.", "", [("run", {})])
    assert speaker.encode(written(speaker, [("run", {})], "", "Hm.")) == speaker.encode(text)


@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}]
)
def test_call_may_end_the_thinking_of_a_model_that_calls_within_it(fields):
    speaker = Speaker(TEMPLATES["hermes"] + "{# <|inner_prefix|> <|inner_suffix|> #}")
    call, fields = written(speaker, [("run", {})]), fields | {"tools": TOOLS}
    within, after = f"<|inner_prefix|>Hm.{call}", f"<|inner_prefix|>Hm.<|inner_suffix|>{call}"
    assert (
        speaker.say(within, **fields) == speaker.say(after, **fields) == ("Hm.", "", [("run", {})])
    )
    assert not speaker.allows(within.replace("run", "walk") + "<|inner_suffix|>" + call, **fields)
    budget = speaker.plan(thinking_token_budget=9, **fields).specs[0].thinking_budget
    assert budget.call_triggers == ("<tool_call>",)
    assert speaker.say("<|inner_prefix|>Hm.<|inner_suffix|>Hi") == ("Hm.", "Hi", [])


def test_number_goes_back_as_it_was_written_where_the_template_takes_text():
    arguments = "{{ f.arguments if f.arguments is string else f.arguments | tojson }}"
    speaker = Speaker(template(f"<do {{{{ f.name }}}}>{arguments}</do>"))
    for given, shown in [('{"a": [19.90, 1e-5]}',) * 2, ('{"a":"\\u00e9"}', '{"a": "é"}')]:
        call = {"id": "1", "function": {"name": "run", "arguments": given}}
        prompt = speaker.prompt(
            [QUESTION, {"role": "assistant", "tool_calls": [call]}], tools=TOOLS
        )
        assert f"<do run>{shown}</do>" in prompt


def test_markers_that_a_user_writes_stay_text():
    speaker = speaker_of("channels")
    [marker] = speaker.encode("<|end|>")
    assert "<|end|>" in speaker.assets.markers
    assert marker not in speaker.plan([{"role": "user", "content": "<|end|>"}]).specs[0].prompt_ids


@pytest.mark.parametrize(
    "call",
    [
        "{{ f.name }} wants {{ f.arguments | length }} of {{ f.arguments | list }}",
        "{{ c.id }} {{ f.name }} {{ f.arguments | tojson }}",
        "<do>{{ f.name }}{% for k, v in f.arguments | items %}<{{ k }}>{{ v | e }}</>{% endfor %};",
    ],
)
def test_format_that_fails_its_check_gives_way_to_the_generic_one(call):
    speaker = Speaker(template(call))
    assert speaker.dialect.problem
    prompt = speaker.prompt([QUESTION, turn([("run", {})])], tools=TOOLS)
    assert "To call a function" in prompt
    assert '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>' in prompt
    assert "TOOLS" not in prompt


def test_template_that_never_ends_is_given_up():
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    assert not Speaker(loops).dialect.origin


@pytest.mark.parametrize(
    "refusal", ["{{ raise_exception('no system role') }}", "{% continue %}"], ids=["fails", "drops"]
)
def test_system_text_goes_in_the_first_user_turn_where_there_is_no_such_role(refusal):
    check = f"{{% if m.role == 'system' %}}{refusal}{{% endif %}}"
    speaker = Speaker(TEMPLATES["generic"].replace("(", f"{check}(", 1))
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert speaker.prompt(messages) == "(user)Be brief.\n\nGo on."
    assert speaker.prompt(messages, tools=TOOLS).startswith("(user)Be brief.\n\nYou can call")


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {"open": "<|use|>", "close": "<|used|>", "content": "json"},
            '<|use|>{"name": "run", "arguments": {"code": "1"}}<|used|>',
        ),
        (
            {"open": "<|use|>", "close": "<|used|>", "content": "python-call-list"},
            '<|use|>[run(code="1")]<|used|>',
        ),
        (
            {
                "open_pattern": r"\s*<use (?P<name>\w+)>",
                "close_pattern": r"</use>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<a (?P<key>\w+)>(?P<value>.*?)</a>"},
            },
            "<use run>\n<a code>1</a>\n</use>",
        ),
        (
            {"open_pattern": r'\n?<use>\s*\{"tool":\s*"(?P<name>\w+)",\s*"with":\s*'}
            | {"close": "}</use>", "content": "json"},
            '<use>\n{"tool": "run", "with": {"code": "1"}}</use>',
        ),
    ],
)
def test_response_template_serves_where_the_chat_template_is_silent(field, text):
    fields = {"thinking": {"open": "<|muse|>", "close": "<|mused|>"}, "tool_calls": field}
    speaker = Speaker(TEMPLATES["generic"], config={"response_template": {"fields": fields}})
    assert speaker.dialect.origin == "the response_template"
    heard = speaker.say(f"<|muse|>Hm.<|mused|>{text}", tools=TOOLS)
    assert heard == ("Hm.", "", [("run", {"code": "1"})])


@pytest.mark.slow
def test_calls_are_read_alike_by_transformers_with_its_own_response_templates():
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    calls = [("run", ARGUMENTS | {"code": "a < b"}), ("run_all", {})]  # it strips bare strings
    for each in _RESPONSE_TEMPLATE_FALLBACKS.values():
        speaker = Speaker(TEMPLATES["generic"], config={"response_template": each})
        assert speaker.dialect.origin == "the response_template"
        text = written(speaker, calls).removeprefix("(assistant)")
        theirs = parse_response(text, each, prefix="", tools=TOOLS)["tool_calls"]
        assert [tuple(call["function"].values()) for call in theirs] == calls
        assert speaker.say(text, tools=TOOLS)[2] == calls


@pytest.mark.parametrize(
    "fields", [7, {"tool_calls": 7}, {"tool_calls": {"open_pattern": "(a+)+"}}]
)
def test_unusable_response_template_is_passed_over(fields):
    config = {"response_template": {"fields": fields}}
    assert not Speaker(TEMPLATES["generic"], config=config).dialect.origin


@pytest.mark.parametrize(
    ("family", "flag", "origin"),
    [
        ("id_first", "mistral", "the chat template"),
        ("braces", "gemma4", "the chat template"),
        ("xml", "hermes", "--tool-call-parser"),
        ("generic", "pythonic", "--tool-call-parser"),
        ("generic", "qwen3_coder", "--tool-call-parser"),
        ("xml", "generic", ""),
    ],
)
def test_flag_overrides_the_template_only_where_they_differ(family, flag, origin):
    speaker = Speaker(TEMPLATES[family], tool_call_parser=flag)
    assert speaker.dialect.origin == origin
    text = written(speaker, [("run", ARGUMENTS)]).removeprefix("(assistant)")
    assert speaker.say(text, tools=TOOLS) == ("", "", [("run", ARGUMENTS)])


def test_requests_variables_win_over_the_servers():
    source = "{{ mood }} {{ enable_thinking }}"
    speaker = Speaker(
        source, default_chat_template_kwargs='{"mood": "a", "enable_thinking": false}'
    )
    assert speaker.prompt() == "a False"
    assert speaker.prompt(chat_template_kwargs={"mood": "b"}, reasoning_effort="low") == "b True"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"tool_call_parser": "hermez"}, "must be one of auto, generic"),
        ({"default_chat_template_kwargs": "[1]"}, "must be a JSON object"),
        ({"default_chat_template_kwargs": "{no"}, "must be a JSON object"),
        ({"default_chat_template_kwargs": '{"tools": []}'}, "cannot set tools"),
    ],
)
def test_bad_flag_is_refused(flags, words):
    with pytest.raises(ValueError, match=words):
        GatewaySettings(**flags)


@pytest.mark.parametrize("name", ["generic", "hermes", "xml"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_model_that_turns_to_prose_after_a_call_is_not_made_to_call_again(name, choice):
    speaker, fields = Speaker(TEMPLATES[name]), {"tools": [tool("f", {})], "tool_choice": choice}
    one, two = (speaker.dialect.calls.render([("f", "{}")] * count) for count in (1, 2))
    for rest in ("\n", "\nI", "\n東"):
        assert speaker.say(one + rest, **fields) == ("", "", [("f", {})])
    assert len(speaker.say(two + "\nI", **fields)[2]) == 2
    assert not any(speaker.allows(one + rest, **fields) for rest in ("\nIt", "\n\n", "\n<"))
