"""Writes an answer's layout as one of xgrammar's structural tags."""

from typing import Any, assert_never

import msgspec

from stanchion_gateway.dialects.dialect import ReasoningFormat
from stanchion_gateway.dialects.layout import Calls, Layout
from stanchion_gateway.field_errors import bad_field
from stanchion_shared.wire.sequences import GrammarSpec

Node = dict[str, Any]


def layout_grammar(layout: Layout) -> GrammarSpec | None:
    if layout.calls is None and (layout.content is None or layout.thinking == "none"):
        return layout.content.grammar if layout.content else None
    root = _answer(layout)
    if layout.thinking != "none":
        root = _sequence(_thinking(layout.reasoning, is_open=layout.thinking == "open"), root)
    tag = {"type": "structural_tag", "format": root}
    return GrammarSpec("structural_tag", msgspec.json.encode(tag).decode())


def _thinking(marks: ReasoningFormat, *, is_open: bool) -> Node:
    begin = "" if is_open else marks.start
    thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": marks.end}
    thinking = _sequence(thought, _text(marks.after))
    return thinking if is_open else {"type": "optional", "content": thinking}


def _answer(layout: Layout) -> Node:
    options = [_content(*layout.content)] if layout.content else []
    if layout.calls is None:
        return _any_of(options)
    calls = _calls(layout.calls)
    if layout.has_free_text:
        return {
            "type": "dispatch",
            "rules": [
                [trigger, _sequence(_text(rest), calls)]
                for trigger, rest in layout.openings.items()
            ],
            "loop": False,
            # Or else thinking could also be read as free text, in which a call may begin.
            "excludes": [layout.reasoning.start] if layout.thinking == "optional" else [],
        }
    opening = _any_of([_text(trigger + rest) for trigger, rest in layout.openings.items()])
    if layout.false_starts:
        abandoned = _any_of([_text(start) for start in layout.false_starts])
        options = [_sequence({"type": "optional", "content": abandoned}, *options)]
    return _any_of([*options, _sequence(opening, calls)])


def _calls(calls: Calls) -> Node:
    """All that follows an opening."""
    tags = [
        {
            "type": "tag",
            "begin": tool.name + calls.format.infix,
            "content": _schema(tool.schema, tool.param) | {"strict": tool.is_strict},
            "end": "",
        }
        for tool in calls.tools
    ]
    repeated = {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": calls.format.separator,
        "at_least_one": True,
        "stop_after_first": not calls.allows_several,
    }
    return _sequence(repeated, _text(calls.format.closing))


def _content(grammar: GrammarSpec, param: str) -> Node:
    match grammar.kind:
        case "json_schema":
            return _schema(msgspec.json.decode(grammar.source), param)
        case "json_object":
            return _schema({"type": "object", "additionalProperties": True}, param)
        case "regex":
            return {"type": "regex", "pattern": grammar.source}
        case "choice":
            return _any_of([_text(choice) for choice in msgspec.json.decode(grammar.source)])
        case "ebnf":
            return {"type": "grammar", "grammar": grammar.source}
        case "structural_tag":
            tag = msgspec.json.decode(grammar.source)
            if not isinstance(tag, dict) or not isinstance(node := tag.get("format"), dict):
                raise bad_field(param, "must have an object named format")
            return node
        case _:
            assert_never(grammar.kind)


def _schema(schema: object, label: str) -> Node:
    return {"type": "json_schema", "json_schema": schema, "label": label}


def _text(value: str) -> Node:
    return {"type": "const_string", "value": value}


def _sequence(*elements: Node) -> Node:
    return {"type": "sequence", "elements": [node for node in elements if node != _text("")]}


def _any_of(elements: list[Node]) -> Node:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}
