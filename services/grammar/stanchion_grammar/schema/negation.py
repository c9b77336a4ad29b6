"""The ways in which a value can fail a schema, which `not`, `oneOf` and `if` need.

Leaving a way out only narrows what is generated, so the hard ones are left out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stanchion_grammar.schema.branch import ALL_KINDS, Part, item_schemas, kinds_of
from stanchion_grammar.schema.document import Document, Schema


@dataclass(frozen=True)
class Fails:
    schema: Schema


@dataclass(frozen=True)
class Avoids:
    kinds: frozenset[str] = frozenset()
    values: tuple[Any, ...] = ()
    patterns: tuple[str, ...] = ()


Way = Sequence[Schema | Fails | Avoids]  # all of which must hold

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}


def ways_to_fail(schema: Part, document: Document) -> Iterator[Way]:
    for keyword, value in schema.items():
        for keywords in _opposites(schema, keyword, value):
            yield [document.derive(keywords, schema, keyword)]
        match keyword:
            case "type":
                yield [Avoids(kinds=kinds_of(schema))]
            case "enum":
                yield [Avoids(values=tuple(value))]
            case "const":
                yield [Avoids(values=(value,))]
            case "pattern":
                yield [Avoids(kinds=ALL_KINDS - {"string"}, patterns=(value,))]
            case "not":
                yield [value]
            case "$ref":
                yield [Fails(document.targets[value])]
            case "allOf":
                yield from ([Fails(option)] for option in value)
            case "anyOf" | "oneOf":
                yield [Fails(option) for option in value]
            case "then" if "if" in schema:
                yield [schema["if"], Fails(value)]
            case "else" if "if" in schema:
                yield [Fails(schema["if"]), Fails(value)]


def _opposites(schema: Part, keyword: str, value: Any) -> Iterator[Part]:
    """Schemas whose every value breaks the keyword."""
    if keyword in _OPPOSITE_BOUNDS and not isinstance(value, bool):
        yield {"type": "number", _OPPOSITE_BOUNDS[keyword]: value}
    elif keyword[3:] in _SIZES and keyword.startswith("max"):
        yield {"type": _SIZES[keyword[3:]], f"min{keyword[3:]}": value + 1}
    elif keyword[3:] in _SIZES and keyword.startswith("min") and value > 0:
        yield {"type": _SIZES[keyword[3:]], f"max{keyword[3:]}": value - 1}
    elif keyword == "required":
        yield from ({"type": "object", "properties": {key: False}} for key in value)
    elif keyword == "properties":
        for key, subschema in value.items():
            yield {"type": "object", "required": [key], "properties": {key: {"not": subschema}}}
    elif keyword == "dependentRequired":
        for key, others in value.items():
            for other in others:
                yield {"type": "object", "required": [key], "properties": {other: False}}
    elif keyword == "contains" and schema.get("minContains", 1) > 0:
        yield {"type": "array", "items": {"not": value}}
    elif keyword in ("prefixItems", "items"):
        first, rest = item_schemas(schema)
        positions = enumerate(first) if isinstance(value, list) else [(len(first), rest)]
        for index, subschema in positions:
            items = [*[True] * index, {"not": subschema}]
            yield {"type": "array", "minItems": len(items), "prefixItems": items}
