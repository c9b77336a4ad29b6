import json

import pytest

from stanchion_grammar.checker import find_violation
from stanchion_shared.wire.sequences import GrammarSpec

DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def violation(schema, text):
    return find_violation(GrammarSpec("json_schema", json.dumps(schema)), text)


@pytest.mark.parametrize(
    "text", ['{"a": 1, "a": 2}', "NaN", "[-Infinity]", "1e999", '"a\tb"', "{} x", "", "[1,]"]
)
def test_only_strict_json_passes(text):
    assert "not valid JSON" in violation(True, text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"items": [{"type": "string"}], "additionalItems": False}, '["a"]', '["a", 1]'),
        ({"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", "1"),
        ({"multipleOf": 0.01}, "0.07", "0.075"),
        ({"pattern": r"^(?<word>\p{Lu}+)$"}, '"ÉA"', '"éa"'),
        ({"pattern": r"^[^]\ud83d\udeb2$"}, '"\\n🚲"', '"🚲"'),
        ({"items": [{"type": "null"}, {"$ref": "#/items/0"}]}, "[null, null]", "[null, 1]"),
        ({"$id": "#top", "type": "array", "items": {"$ref": "#top"}}, "[[]]", "[[1]]"),
    ],
)
def test_every_drafts_keywords_are_understood(schema, valid, invalid):
    assert violation(schema, valid) is None
    assert violation(schema, invalid) is not None


def test_a_violation_names_its_place_and_not_the_value():
    schema = {"properties": {"tags": {"items": {"maxLength": 2}}}}
    assert violation(schema, '{"tags": ["a", "private"]}') == (
        "the value at $.tags[1] breaks 'maxLength'"
    )


def test_a_remote_reference_is_not_fetched(tmp_path):
    (tmp_path / "anything.json").write_text("true")
    assert "not fetched" in violation({"$ref": (tmp_path / "anything.json").as_uri()}, "1")


def test_a_json_object_must_be_an_object_and_a_choice_must_be_listed():
    assert find_violation(GrammarSpec("json_object"), '{"a": [1]}') is None
    assert find_violation(GrammarSpec("json_object"), "[]") is not None
    assert find_violation(GrammarSpec("choice", '["yes", "no"]'), "no") is None
    assert find_violation(GrammarSpec("choice", '["yes", "no"]'), "n") is not None
