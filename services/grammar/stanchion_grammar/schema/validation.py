"""Validates a value with the jsonschema library, whichever draft's keywords the schema uses."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.validators import extend
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from stanchion_grammar.refusal import GrammarError, shorten
from stanchion_grammar.schema.document import Document, Schema, path_step

_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Any], _Errors]


class Validator:
    def __init__(self, document: Document) -> None:
        self._document = document
        # A registry of our own, because the default one fetches addresses that it does not know.
        registry: Registry[Any] = Registry().with_resources(
            (key, Resource.opaque(target)) for key, target in document.targets.items()
        )
        self._validator = _AnyDraftValidator(document.root, registry=registry.crawl())

    def find_violation(self, value: Any) -> str | None:
        """Says where `value` breaks which keyword, without quoting the value."""
        error = self._first_error(value, self._document.root)
        if error is None:
            return None
        path = shorten("$" + "".join(map(path_step, error.absolute_path)), 300)
        return f"the value at {path} breaks '{error.validator or 'false'}'"

    def accepts(self, value: Any, subschema: Schema) -> bool:
        return self._first_error(value, subschema) is None

    def _first_error(self, value: Any, schema: Schema) -> ValidationError | None:
        try:
            return next(self._validator.evolve(schema=schema).iter_errors(value), None)
        except Unresolvable:
            raise GrammarError("A '$ref' leads outside the schema, and is not fetched.") from None


def exact(number: float) -> Fraction:
    """The decimal that the client wrote: 0.1 is one tenth, and not the float nearest to it."""
    return Fraction(repr(number))


def matches(pattern: str, text: str) -> bool:
    try:
        return _compile(pattern).search(text) is not None
    except regex.error as error:
        raise GrammarError(f"The 'pattern' {shorten(pattern)} is not valid: {error}.") from None


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> "regex.Pattern[str]":
    """Unlike `re`, this reads JavaScript's named groups, \\p{...}, [^] and pairs of surrogates."""
    pattern = regex.sub(
        r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})",
        lambda pair: bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"),
        pattern,
    )
    return regex.compile(regex.sub(r"\[\^\](?![^[]*\])", r"[\\s\\S]", pattern))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("no match")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _additional_properties(validator: Any, subschema: Any, value: Any, schema: Any) -> _Errors:
    declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in declared and not any(matches(pattern, key) for pattern in patterns):
            if subschema is False:
                yield ValidationError("not allowed", path=[key])
            else:
                yield from validator.descend(value[key], subschema, path=key)


def _enum(validator: Any, options: list[Any], value: Any, schema: Any) -> _Errors:
    # The library's own goes through the list, which is done for each value of it.
    if comparable(value) not in _comparables(_ByIdentity(options)):
        yield ValidationError("not listed")


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    values: list[Any]

    def __hash__(self) -> int:
        return id(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.values is self.values


@lru_cache(maxsize=64)
def _comparables(listed: _ByIdentity) -> frozenset[Hashable]:
    return frozenset(map(comparable, listed.values))


def comparable(value: Any) -> Hashable:
    """Equal where JSON Schema says so: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    return (
        tuple(map(comparable, value)) if isinstance(value, list) else (value, type(value) is bool)
    )


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> _Errors:
    if validator.is_type(value, "number") and exact(value) % exact(step):
        yield ValidationError("not a multiple")


def _older_if(form: type, keyword: str, older: _Keyword | None) -> _Keyword:
    """Reads `keyword` as an older draft does when its value has that draft's form."""

    def check(validator: Any, setting: Any, value: Any, schema: Any) -> _Errors:
        read = older if isinstance(setting, form) else Draft202012Validator.VALIDATORS[keyword]
        if read is not None:
            yield from read(validator, setting, value, schema)

    return check


def _bound(keyword: str, flag: str) -> _Keyword:
    """Draft 4 makes a bound exclusive with a boolean beside it."""

    def check(validator: Any, bound: Any, value: Any, schema: Any) -> _Errors:
        draft = Draft4Validator if schema.get(flag) is True else Draft202012Validator
        yield from draft.VALIDATORS[keyword](validator, bound, value, schema)

    return check


def _additional_items(validator: Any, subschema: Any, value: Any, schema: Any) -> _Errors:
    if isinstance(schema.get("items"), list):
        yield from Draft7Validator.VALIDATORS["additionalItems"](
            validator, subschema, value, schema
        )


_AnyDraftValidator: Any = extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "additionalItems": _additional_items,
        "additionalProperties": _additional_properties,
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        "enum": _enum,
        "exclusiveMaximum": _older_if(bool, "exclusiveMaximum", None),
        "exclusiveMinimum": _older_if(bool, "exclusiveMinimum", None),
        "items": _older_if(list, "items", Draft7Validator.VALIDATORS["items"]),
        "maximum": _bound("maximum", "exclusiveMaximum"),
        "minimum": _bound("minimum", "exclusiveMinimum"),
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
    },
)
