"""The many fields that can constrain an answer, read into one constraint."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from pydantic import ConfigDict, Field, model_validator

from stanchion_gateway.dialects.layout import Constraint
from stanchion_gateway.field_errors import bad_field, missing_field, unsupported_field
from stanchion_gateway.json_input import parse_json
from stanchion_gateway.protocols.shapes import Schema, Shape, Texts
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.sequences import GrammarKind, GrammarSpec

Asked = tuple[str, GrammarKind, Any]  # a field, what it holds, and its value or None


class NamedSchema(Shape):
    name: str = "answer"
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Shape):
    model_config = ConfigDict(extra="allow")  # a structural tag is passed on whole

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema")  # as llama.cpp's clients send it


# vLLM's, and true of every answer here.
_HARMLESS_OPTIONS = {"disable_any_whitespace", "disable_fallback"}


class StructuredOutputs(Shape):
    json_: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    whitespace_pattern: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_options(cls, given: object) -> object:
        """Ignoring an unknown field here would answer a constrained request without constraint."""
        known = {field.alias or name for name, field in cls.model_fields.items()}
        if not isinstance(given, dict):
            return given
        used = {name for name, value in given.items() if value}
        if used - _HARMLESS_OPTIONS and all(given.get(name) is None for name in known):
            raise ValueError(
                "must have json, json_object, regex, choice, grammar or structural_tag"
            )
        return given


class ConstraintFields(Shape):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older fields.
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    # llama.cpp's and SGLang's.
    json_schema: Schema | str | None = None
    regex: str = ""
    grammar: str = ""
    ebnf: str = ""

    def constraint(self, max_depth: int) -> Constraint | None:
        if self.structured_outputs.whitespace_pattern is not None:
            param = "structured_outputs.whitespace_pattern"
            raise unsupported_field(param, "whitespace in JSON is always bounded")
        given = [
            Constraint(GrammarSpec(kind, _source(kind, value, param, max_depth)), param)
            for param, kind, value in self._asked()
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

    def _asked(self) -> Iterator[Asked]:
        if (form := self.response_format) and form.type != "text":
            yield "response_format", *_read_format(form)
        outputs = self.structured_outputs
        yield "structured_outputs.json", "json_schema", outputs.json_
        yield "structured_outputs.json_object", "json_object", outputs.json_object or None
        yield "structured_outputs.regex", "regex", outputs.regex
        yield "structured_outputs.choice", "choice", outputs.choice
        yield "structured_outputs.grammar", "ebnf", outputs.grammar
        yield "structured_outputs.structural_tag", "structural_tag", outputs.structural_tag
        yield "guided_json", "json_schema", self.guided_json
        yield "guided_regex", "regex", self.guided_regex
        yield "guided_choice", "choice", self.guided_choice
        yield "guided_grammar", "ebnf", self.guided_grammar
        yield "structural_tag", "structural_tag", self.structural_tag
        yield "json_schema", "json_schema", self.json_schema
        yield "regex", "regex", self.regex or None
        yield "grammar", "ebnf", self.grammar or None
        yield "ebnf", "ebnf", self.ebnf or None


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
        raise bad_field(param, "is empty; give at least one choice")
    if isinstance(value, str):
        value = parse_json(value, max_depth=max_depth, param=param)
        if not isinstance(value, dict | bool):
            raise bad_field(param, "must hold a JSON object")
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
