"""One way of satisfying a schema, with every choice made: keywords that all apply at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stanchion_grammar.schema.document import Document, Schema
from stanchion_grammar.schema.validation import matches

# The types, without their overlap: a number is an integer or a fraction.
ALL_KINDS = frozenset({"object", "array", "string", "integer", "fraction", "boolean", "null"})
NUMBERS = frozenset({"integer", "fraction"})

STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
NUMBER_KEYWORDS = ("multipleOf", "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
NEGATING_KEYWORDS = ("not", "oneOf", "if")

Part = dict[str, Any]


@dataclass(frozen=True)
class Branch:
    parts: tuple[Part, ...] = ()  # their `allOf`, `$ref`, `anyOf` and so on are dealt with
    kinds: frozenset[str] = ALL_KINDS
    values: tuple[Any, ...] | None = None  # if given, all that is allowed, and nothing else counts
    excluded_values: tuple[Any, ...] = ()
    excluded_patterns: tuple[str, ...] = ()

    def having(self, *keywords: str) -> Iterator[tuple[Part, str]]:
        return ((part, keyword) for keyword in keywords for part in self.parts if keyword in part)

    def all_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def size_limits(self, of: str) -> tuple[int, int | None]:
        """`of` is "Length", "Items" or "Properties"."""
        low = max(map(int, self.all_of(f"min{of}")), default=0)
        return low, min(map(int, self.all_of(f"max{of}")), default=None)

    def constants(self) -> list[bool | None]:
        """Those of `true`, `false` and `null` that are allowed."""
        kinds = {True: "boolean", False: "boolean", None: "null"}
        allowed = (value for value, kind in kinds.items() if kind in self.kinds)
        return [value for value in allowed if not any(value is v for v in self.excluded_values)]

    def required_keys(self) -> list[str]:
        keys = [key for required in self.all_of("required") for key in required]
        # pydantic cannot read a union without its tag, even where the tag has a default.
        for discriminator in self.all_of("discriminator"):
            if isinstance(discriminator, dict) and isinstance(
                discriminator.get("propertyName"), str
            ):
                keys.append(discriminator["propertyName"])
        return list(dict.fromkeys(keys))

    def declared_keys(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.all_of("properties") for key in keys))

    def schemas_of_key(self, key: str) -> list[Schema]:
        """All that apply to its value, except for `unevaluatedProperties`."""
        return [s for part in self.parts for s in member_schemas(part, key, matched_by(part, key))]

    def applied_within(self, part: Part, document: Document) -> Iterator[Part]:
        """`part` and those of its subschemas that hold here: what `unevaluated...` looks at."""
        yield part
        inner = [s for keyword in ("allOf", "anyOf", "oneOf") for s in part.get(keyword, ())]
        if "$ref" in part:
            inner.append(document.targets[part["$ref"]])
        if "if" in part:
            holds = part["if"] is True or self.includes(part["if"])
            inner += [part["if"], part.get("then")] if holds else [part.get("else")]
        for schema in filter(self.includes, inner):
            yield from self.applied_within(schema, document)

    def includes(self, schema: object) -> bool:
        return any(schema is part for part in self.parts)


def kinds_of(part: Part) -> frozenset[str]:
    if "type" not in part:
        return ALL_KINDS
    types = frozenset([part["type"]] if isinstance(part["type"], str) else part["type"])
    return types - {"number"} | NUMBERS if "number" in types else types


def matched_by(part: Part, key: str) -> set[str]:
    return {pattern for pattern in part.get("patternProperties", ()) if matches(pattern, key)}


def member_schemas(part: Part, key: str | None, matched: set[str]) -> list[Schema]:
    """What `part` asks of a key's value. The key is None if it is none of the declared ones."""
    schemas = [s for pattern, s in part.get("patternProperties", {}).items() if pattern in matched]
    if key in part.get("properties", ()):
        return [part["properties"][key], *schemas]
    return schemas or ([part["additionalProperties"]] if "additionalProperties" in part else [])


def item_schemas(part: Part) -> tuple[list[Schema], Schema | None]:
    """Those of an array's first items, and that of the rest, in either draft's keywords."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems")
    return part.get("prefixItems", []), part.get("items")
