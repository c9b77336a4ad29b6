"""Refuses what would be refused wherever it stood, before anything is translated."""

import re
from collections.abc import Iterator
from typing import Any

from stanchion_grammar.refusal import GrammarError, shorten
from stanchion_grammar.regular.syntax import RegexError, parse
from stanchion_grammar.schema.document import Document, Schema, subschemas
from stanchion_grammar.schema.validation import matches

_IN_PLACE = frozenset(
    {"allOf", "anyOf", "dependencies", "dependentSchemas", "else", "if", "not", "oneOf", "then"}
)


def screen(document: Document) -> None:
    """Looks at the subschemas in use. A definition that nothing refers to may be anything."""
    used: dict[int, dict[str, Any]] = {}
    stack = [document.root]
    while stack:
        schema = stack.pop()
        if isinstance(schema, dict) and id(schema) not in used:
            used[id(schema)] = schema
            _screen_keywords(document, schema)
            stack += (
                s for k, s in _children(document, schema) if k not in ("$defs", "definitions")
            )
    if any("unevaluatedProperties" in schema for schema in used.values()):
        for schema in used.values():
            _screen_for_unevaluated(document, schema)
    cleared: set[int] = set()
    for schema in used.values():
        _screen_cycles(document, schema, [], cleared)


def _screen_for_unevaluated(document: Document, schema: dict[str, Any]) -> None:
    """The validator works out which keys were evaluated with Python's own, poorer, regexes."""
    for pattern in schema.get("patternProperties", ()):
        try:
            re.compile(pattern)
        except re.error:
            reason = "has a pattern that cannot be checked together with 'unevaluatedProperties'"
            raise document.blame(schema, "patternProperties", reason) from None


def _screen_keywords(document: Document, schema: dict[str, Any]) -> None:
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if keyword in schema:
            raise document.blame(schema, keyword, "cannot be enforced; use '$ref'")
    if (reference := document.unresolved.get(schema.get("$ref", ""))) is not None:
        reason = f"leads to {shorten(reference)}, which is not in the schema. Nothing is fetched"
        raise document.blame(schema, "$ref", reason)
    patterns = [("patternProperties", pattern) for pattern in schema.get("patternProperties", ())]
    if "pattern" in schema:
        patterns.append(("pattern", schema["pattern"]))
    for keyword, pattern in patterns:
        try:
            parse(pattern)
            matches(pattern, "")  # the last guard has to read it too
        except RegexError as error:
            raise document.blame(schema, keyword, str(error)) from None
        except GrammarError:
            raise document.blame(schema, keyword, "is not a valid regex") from None


def _screen_cycles(
    document: Document, schema: Schema, path: list[dict[str, Any]], cleared: set[int]
) -> None:
    """No validator could finish with a schema that applies itself to the same value."""
    if isinstance(schema, bool) or id(schema) in cleared:
        return
    if any(schema is earlier for earlier in path):
        culprit = next(earlier for earlier in reversed(path) if "$ref" in earlier)
        raise document.blame(culprit, "$ref", "leads back to itself without describing a value")
    for keyword, child in _children(document, schema):
        if keyword == "$ref" or keyword in _IN_PLACE:
            _screen_cycles(document, child, [*path, schema], cleared)
    cleared.add(id(schema))


def _children(document: Document, schema: dict[str, Any]) -> Iterator[tuple[str, Schema]]:
    if "$ref" in schema:
        yield "$ref", document.targets[schema["$ref"]]
    yield from ((keyword, child) for keyword, _, child in subschemas(schema))
