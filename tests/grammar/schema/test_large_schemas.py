"""What keeps a compile's cost in proportion to its schema, counted and not timed."""

import pytest

from stanchion_grammar import compiler
from stanchion_grammar.schema import validation
from stanchion_grammar.schema.document import Document
from tests.grammar.matching import Grammar, vocabulary
from tests.grammar.notations.test_structural_tags import tools

LARGE = {
    "enum": lambda n: ("json_schema", {"enum": [f"value {i}" for i in range(8 * n)]}),
    "optional keys": lambda n: (
        "json_schema",
        {"properties": {f"key {i}": {"type": "string"} for i in range(n)}},
    ),
    "tools": lambda n: (
        "structural_tag",
        tools(
            *({"properties": {f"{key}{i}": {"type": "string"} for key in "ab"}} for i in range(n))
        ),
    ),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_schemas_keys_and_values_get_no_masks_while_it_compiles(kind, monkeypatch):
    """They cost xgrammar the square of their number."""
    sources, compile_ = [], compiler.xgrammar.GrammarCompiler.compile_grammar

    def noting(self, source):
        compiled = compile_(self, source)
        sources.extend([source] * (self in eager))
        return compiled

    eager = [vocabulary(False)[0]._xgrammar]
    monkeypatch.setattr(compiler.xgrammar.GrammarCompiler, "compile_grammar", noting)
    Grammar(*LARGE[kind](500))
    assert sources
    assert not [source for source in sources if "499\\u0022" in source]


def test_an_enums_values_are_each_looked_at_a_few_times(monkeypatch):
    looks = []

    class Value(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            looks.append(other)
            return int(self) == other

    document = Document({"enum": [Value(number) for number in range(300)]}, "$")
    validator = validation.Validator(document)
    assert all(validator.accepts(number, document.root) for number in range(300))
    assert len(looks) < 3 * 300
    assert not any(validator.accepts(value, document.root) for value in (True, "1", [1], 300))
