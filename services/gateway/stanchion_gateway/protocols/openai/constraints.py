"""Reads the many fields that can constrain an answer into one grammar."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from stanchion_gateway.json_input import missing_field, parse_json, unsupported_field
from stanchion_gateway.protocols.openai.options import ConstraintFields, ResponseFormat
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.sequences import GrammarKind, GrammarSpec


@dataclass(frozen=True)
class Constraint:
    grammar: GrammarSpec
    param: str  # the field to blame if the grammar is refused

    @property
    def is_json(self) -> bool:
        return self.grammar.kind in ("json_schema", "json_object")


def read_constraint(request: ConstraintFields, *, max_depth: int) -> Constraint | None:
    if request.structured_outputs.whitespace_pattern is not None:
        param = "structured_outputs.whitespace_pattern"
        raise unsupported_field(param, "whitespace in JSON is always bounded")
    given = [
        Constraint(GrammarSpec(kind, _source(kind, value, param, max_depth)), param)
        for param, kind, value in _fields(request)
        if value is not None
    ]
    # Clients written for vLLM often ask for JSON mode and give the schema in another field.
    if any(constraint.grammar.kind == "json_schema" for constraint in given):
        given = [constraint for constraint in given if constraint.grammar.kind != "json_object"]
    for other in given[1:]:
        if other.grammar != given[0].grammar:
            message = f"{given[0].param} and {other.param} both constrain the answer; keep one."
            raise bad_request(message, param=other.param)
    return given[0] if given else None


def _fields(request: ConstraintFields) -> Iterator[tuple[str, GrammarKind, Any]]:
    if (form := request.response_format) and form.type != "text":
        yield "response_format", *_read_format(form)
    outputs = request.structured_outputs
    yield "structured_outputs.json", "json_schema", outputs.json_
    yield "structured_outputs.json_object", "json_object", outputs.json_object or None
    yield "structured_outputs.regex", "regex", outputs.regex
    yield "structured_outputs.choice", "choice", outputs.choice
    yield "structured_outputs.grammar", "ebnf", outputs.grammar
    yield "structured_outputs.structural_tag", "structural_tag", outputs.structural_tag
    yield "guided_json", "json_schema", request.guided_json
    yield "guided_regex", "regex", request.guided_regex
    yield "guided_choice", "choice", request.guided_choice
    yield "guided_grammar", "ebnf", request.guided_grammar
    yield "structural_tag", "structural_tag", request.structural_tag
    yield "json_schema", "json_schema", request.json_schema
    yield "regex", "regex", request.regex or None
    yield "grammar", "ebnf", request.grammar or None
    yield "ebnf", "ebnf", request.ebnf or None


def _read_format(form: ResponseFormat) -> tuple[GrammarKind, Any]:
    if form.type == "structural_tag":
        return form.type, {"type": form.type, **(form.model_extra or {})}
    schema = form.json_schema.schema_ if form.json_schema else form.schema_
    if schema is not None:
        return "json_schema", schema
    if form.type == "json_schema":
        raise missing_field("response_format.json_schema")
    return "json_object", True


def _source(kind: GrammarKind, value: Any, param: str, max_depth: int) -> str:
    if kind == "json_object":
        return ""
    if kind in ("regex", "ebnf"):
        return str(value)
    if kind == "choice" and not value:
        raise bad_request(f"{param} is empty; give at least one choice.", param=param)
    if isinstance(value, str):
        value = parse_json(value, max_depth=max_depth, param=param)
        if not isinstance(value, dict | bool):
            raise bad_request(f"{param} must hold a JSON object.", param=param)
    if kind == "json_schema" and _is_named_schema(value):
        value = value["schema"]
    return msgspec.json.encode(value).decode()


def _is_named_schema(value: Any) -> bool:
    """OpenAI's wrapper. Read as a schema it has no known keyword, and would allow anything."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("schema"), dict | bool)
        and value.keys() <= {"schema", "name", "description", "strict"}
    )
