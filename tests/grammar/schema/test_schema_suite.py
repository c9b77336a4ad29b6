"""The JSON Schema Test Suite for draft 2020-12, through screen, compiler and matcher."""

import itertools
import json
import random

import pytest

from stanchion_grammar.checker import find_violation
from stanchion_grammar.refusal import GrammarError
from tests.grammar.matching import Grammar
from tests.harness import reference_data


def serialisations(value):
    """With every order of keys, since a grammar allows only one."""
    if isinstance(value, dict):
        for keys in itertools.islice(itertools.permutations(value), 120):
            for texts in itertools.product(*(serialisations(value[key]) for key in keys)):
                names = (json.dumps(key, ensure_ascii=False) for key in keys)
                yield "{" + ", ".join(map("{}: {}".format, names, texts)) + "}"
    elif isinstance(value, list):
        yield from (
            f"[{', '.join(texts)}]" for texts in itertools.product(*map(serialisations, value))
        )
    else:
        yield from {json.dumps(value), json.dumps(value, ensure_ascii=False)}


@pytest.fixture(scope="module")
def groups():
    """Each schema's tests, with its grammar or None if it was refused."""
    found = []
    for path in sorted(reference_data.require("json-schema-test-suite").glob("*.json")):
        for group in json.loads(path.read_text(encoding="utf-8")):
            try:
                grammar = Grammar("json_schema", group["schema"])
            except GrammarError:
                grammar = None
            found.append((f"{path.stem}: {group['description']}", group["tests"], grammar))
    return found


@pytest.mark.slow
def test_no_accepted_schema_admits_an_invalid_instance(groups):
    admitted = [
        (name, test["description"])
        for name, tests, grammar in groups
        for test in tests
        if grammar and not test["valid"] and any(map(grammar.accepts, serialisations(test["data"])))
    ]
    assert admitted == []


@pytest.mark.slow
def test_the_last_guard_agrees_with_the_suite(groups):
    disagreements = [
        (name, test["description"])
        for name, tests, grammar in groups
        for test in tests
        # A metaschema of the suite's own turns keywords off. It is not fetched, so they stay on.
        if grammar
        and not name.startswith("vocabulary")
        and (find_violation(grammar.spec, json.dumps(test["data"])) is None) != test["valid"]
    ]
    assert disagreements == []


@pytest.mark.slow
def test_what_the_masks_allow_is_valid(groups):
    rng = random.Random(0)
    for name, _, grammar in groups:
        for _ in range(3 if grammar else 0):
            if (text := grammar.walk(rng, eagerness=0.4)) is not None:
                violation = find_violation(grammar.spec, text)
                assert violation is None or "is repeated" in violation, (name, text)


@pytest.mark.slow
def test_the_docs_give_the_share_that_is_accepted(groups, pytestconfig):
    num_accepted = sum(grammar is not None for _, _, grammar in groups)
    docs = (pytestconfig.rootpath / "docs/performance.md").read_text(encoding="utf-8")
    assert f"{num_accepted} of its {len(groups)} schemas" in " ".join(docs.split())
