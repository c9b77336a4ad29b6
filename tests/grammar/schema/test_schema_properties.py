"""Whatever a walk through the masks of a random schema writes is valid, by an outside judge."""

import json
import random

from jsonschema import Draft202012Validator

from stanchion_grammar.refusal import GrammarError
from tests.grammar.matching import Grammar

KEYS = ["a", "b", "ab", 'q"', "é"]
VALUES = [None, True, False, 0, 1, 1.0, -3, 2.5, "", "a", "ab", "東\n", [], [1], {}, {"a": 1}]
PATTERNS = ["^a", "b$", "a", "^[a-c]{2,4}$", r"^\d+$", r"^[^a]*$", r'^["\\\n]+$', r"^\S.*\S$"]
PATTERNS += [r"^(?!a)\w{1,3}$", "^(ab)*$", "^.{0,70}$"]
BOUNDS = [-100, -2.5, -1, 0, 0.1, 1, 3, 7.25, 10, 99, 1000]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_schema(rng, depth, *, can_refer=False):
    if rng.random() < 0.06:
        return rng.random() < 0.7
    if can_refer and rng.random() < 0.08:
        return {"$ref": "#"}

    def same():
        return random_schema(rng, depth - 1, can_refer=can_refer)

    def inner():
        return random_schema(rng, depth - 1, can_refer=True)

    def some(items, most=3):
        return rng.sample(items, rng.randint(1, most))

    def count():
        return rng.randint(0, 3)

    by_type = {
        "string": {
            "minLength": count,
            "maxLength": lambda: rng.choice([0, 1, 3, 6, 66]),
            "pattern": lambda: rng.choice(PATTERNS),
        },
        "number": {
            **dict.fromkeys(
                ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
                lambda: rng.choice(BOUNDS),
            ),
            "multipleOf": lambda: rng.choice([2, 3, 10, 0.5, 0.25]),
        },
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner() for _ in range(rng.randint(1, 2))],
            "contains": inner,
            "unevaluatedItems": inner,
            "uniqueItems": lambda: True,
            **dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), count),
        },
        "object": {
            "properties": lambda: {key: inner() for key in some(KEYS)},
            "required": lambda: some(KEYS, 2),
            "additionalProperties": inner,
            "unevaluatedProperties": inner,
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS[:5], 2)},
            "propertyNames": inner,
            "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS, 2)},
            "dependentSchemas": lambda: {rng.choice(KEYS): same()},
            **dict.fromkeys(("minProperties", "maxProperties"), count),
        },
    }
    combinators = {
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: [same(), same()]),
        **dict.fromkeys(("not", "then", "else"), same),
    }

    kind = rng.choice(list(by_type)[: 4 if depth > 0 else 2])
    schema = {keyword: by_type[kind][keyword]() for keyword in some(list(by_type[kind]))}
    if (draw := rng.random()) < 0.5:
        schema["type"] = rng.choice(["integer", "number"]) if kind == "number" else kind
    elif draw < 0.65:
        schema["type"] = some(TYPES)
    elif draw < 0.8:
        schema["enum"] = some(VALUES, 6)
    if depth > 0 and rng.random() < 0.6:
        schema |= {keyword: combinators[keyword]() for keyword in some(list(combinators), 2)}
        if "then" in schema or "else" in schema:
            schema["if"] = same()
    return schema


def has_repeated_key(text):
    sizes = []
    json.loads(text, object_pairs_hook=lambda pairs: sizes.append(len(pairs) - len(dict(pairs))))
    return any(sizes)


def check_random_schemas(seeds, *, is_real):
    """Returns how many answers were judged."""
    num_answers = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_schema(rng, rng.randint(0, 2))
        try:
            grammar = Grammar("json_schema", schema, is_real=is_real)
        except GrammarError:
            continue
        for eagerness in (0.02, 0.2, 0.3, 0.5, 0.5, 0.8):
            text = grammar.walk(rng, max_tokens=120, eagerness=eagerness)
            if text is not None:
                assert not has_repeated_key(text), (seed, schema, text)
                assert Draft202012Validator(schema).is_valid(json.loads(text)), (seed, schema, text)
                num_answers += 1
    return num_answers


def test_every_answer_to_a_random_schema_is_valid():
    assert check_random_schemas(range(150), is_real=False) > 400


def test_the_same_holds_with_a_real_vocabulary():
    assert check_random_schemas(range(1000, 1012), is_real=True) > 20
