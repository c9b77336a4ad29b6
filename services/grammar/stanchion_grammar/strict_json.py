"""JSON as the standard has it, without the extensions that Python's parser allows."""

import json
import math
from typing import Any, NoReturn

from stanchion_grammar.refusal import GrammarError, shorten


def parse_json(text: str) -> Any:
    """Raises `ValueError`, also for a repeated key, NaN, or a number too large for a float."""
    return json.loads(
        text, object_pairs_hook=_object, parse_constant=_constant, parse_float=_finite_float
    )


def parse_source(source: str, what: str) -> Any:
    try:
        return parse_json(source)
    except ValueError as error:
        raise GrammarError(f"The {what} is not valid JSON: {error}") from None


def render_json(value: Any) -> str:
    """The one way in which a grammar writes a fixed value."""
    # Only an escape can write a lone surrogate.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {shorten(json.dumps(key))} is repeated")
        members[key] = value
    return members


def _constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _finite_float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {shorten(text)} is too large")
    return value
