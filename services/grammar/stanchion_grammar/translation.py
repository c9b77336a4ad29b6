"""Turns each kind of constraint into one of xgrammar's grammars."""

import json
from typing import Any, assert_never

import xgrammar

from stanchion_grammar.refusal import GrammarError
from stanchion_grammar.schema.document import Document, Schema, SchemaError, subschemas
from stanchion_grammar.strict_json import parse_source
from stanchion_shared.sequences import GrammarSpec

_UNENFORCED = {
    *("$dynamicRef", "additionalItems", "allOf", "contains", "dependencies", "dependentRequired"),
    *("dependentSchemas", "if", "maxLength", "minLength", "multipleOf", "not", "oneOf", "pattern"),
    *("patternProperties", "unevaluatedItems", "unevaluatedProperties", "uniqueItems"),
}


def translate(spec: GrammarSpec) -> xgrammar.Grammar:
    match spec.kind:
        case "json_schema":
            return _from_schema(parse_source(spec.source, "schema"), "$", is_strict=True)
        case "json_object":
            return _from_schema({"type": "object", "additionalProperties": True}, "$", True)
        case "regex":
            return xgrammar.Grammar.from_regex(spec.source)
        case "choice":
            choices = parse_source(spec.source, "list of choices")
            if not choices:
                raise GrammarError("The list of choices is empty.")
            literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
            return xgrammar.Grammar.from_ebnf("root ::= " + " | ".join(literals))
        case "ebnf":
            return xgrammar.Grammar.from_ebnf(spec.source)
        case "structural_tag":
            tag = _rewrite(parse_source(spec.source, "structural tag"))
            return xgrammar.Grammar.from_structural_tag(tag)
        case _:
            assert_never(spec.kind)


def _rewrite(node: Any) -> Any:
    if isinstance(node, list):
        return [_rewrite(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "json_schema":
        grammar = _from_schema(
            node["json_schema"], node.get("label", "$"), node.get("strict", True)
        )
        return {"type": "grammar", "grammar": str(grammar)}
    return {key: _rewrite(value) for key, value in node.items()}


def _from_schema(schema: Any, label: str, is_strict: bool) -> xgrammar.Grammar:
    source = json.dumps(schema)
    document = Document(schema, label)
    if is_strict:
        _screen(document, document.root)
    return xgrammar.Grammar.from_json_schema(source, any_whitespace=False)


def _screen(document: Document, schema: Schema) -> None:
    if isinstance(schema, bool):
        return
    for keyword in schema:
        if keyword in _UNENFORCED or (keyword == "$ref" and schema[keyword] in document.unresolved):
            raise SchemaError(keyword, document.path_of(schema), "cannot be enforced")
    for _, subschema in subschemas(schema):
        _screen(document, subschema)
