"""Which orders of keys the grammar and the worker allow between them."""

import itertools
import json
import random

import pytest

from tests.grammar.matching import Grammar, refusal
from tests.grammar.notations.test_structural_tags import tools

VALUES = {"path": "a", "offset": 1, "off": True, "limit": [2], "größe": {"offset": 3}}
PROPERTIES = {
    "path": {"type": "string"},
    "offset": {"type": "integer"},
    "off": {"type": "boolean"},
    "limit": {"items": {"type": "integer"}},
    "größe": {"properties": {"offset": {"type": "integer"}}},
}


def text_of(keys):
    members = (json.dumps({key: VALUES[key]}, ensure_ascii=False)[1:-1] for key in keys)
    return "{" + ", ".join(members) + "}"


def sequences():
    return itertools.chain(*(itertools.product(VALUES, repeat=count) for count in range(5)))


@pytest.mark.parametrize(("low", "high"), [(0, 9), (3, 3)])
@pytest.mark.parametrize("required", [[], ["path", "limit"]])
def test_a_tool_that_is_not_strict_takes_its_keys_in_any_order_each_once(required, low, high):
    limits = {"minProperties": low, "maxProperties": high}
    schema = {"properties": PROPERTIES, "required": required, **limits}
    grammar = Grammar("structural_tag", tools(schema, strict=False))
    for keys in sequences():
        is_valid = low <= len(set(keys)) == len(keys) <= high and set(required) <= set(keys)
        assert grammar.accepts(f'A " and a {{. <call>f0{text_of(keys)}</call>') == is_valid, keys


def test_a_strict_schema_keeps_its_order_but_for_optional_keys_that_were_passed_over():
    grammar = Grammar("json_schema", {"properties": PROPERTIES, "required": ["path", "limit"]})
    assert grammar.accepts(text_of(["path", "off", "limit", "größe", "offset"]))
    assert not grammar.starts('{"limit"')
    assert not grammar.starts('{"path": "a", "größe"')


@pytest.mark.parametrize("is_real", [False, True])
def test_no_token_leads_to_where_only_a_repeat_could_follow(is_real):
    names = ["name", "name_x", "é", "è", 'a", "b']
    schema = {"properties": {name: {"type": "string", "maxLength": 300} for name in names}}
    grammar = Grammar("json_schema", schema, is_real=is_real)
    for written in itertools.permutations(names, 4):
        start = json.dumps(dict.fromkeys(written, "x"), ensure_ascii=False)[:-1] + ', "'
        [last] = (json.dumps(n, ensure_ascii=False)[1:] for n in names if n not in written)
        rest = f'{last}: "'.encode()
        assert {
            token[: len(rest)] == rest[: len(token)] for token in grammar.may_follow(start)
        } == {True}
    ends = grammar.may_follow(f'{start}{last}: "x')
    assert (b'"}' in ends, {b'",', b'", "', b'."),'} & ends) == (True, set())
    assert grammar.may_follow(f'{start}{last}: "x"') == {b"}"}
    assert not grammar.starts(f'{start}{last}: "x",')


@pytest.mark.parametrize("trigger", ['{"name": "', '": "', "["])
def test_quotes_and_brackets_before_the_arguments_hide_no_repeat(trigger):
    schema = {"properties": {key: {"const": 1} for key in "ab"}}
    grammar = Grammar("structural_tag", tools(schema, trigger=trigger, strict=False))
    assert grammar.may_follow(f'{trigger}f0{{"a": 1, "') == {b"b"}


def test_optional_keys_that_can_have_no_value_do_not_count_towards_the_least_number():
    schema = {"properties": {"a": True, "b": {"enum": []}, "c": True}}
    assert "minProperties" in refusal("json_schema", schema | {"minProperties": 3})
    grammar, rng = Grammar("json_schema", schema | {"minProperties": 2}), random.Random(0)
    texts = filter(None, (grammar.walk(rng, eagerness=0.8) for _ in range(30)))
    assert {tuple(json.loads(text)) for text in texts} == {("a", "c"), ("c", "a")}
