"""Writes an answer's layout as one of xgrammar's structural tags."""

import re
from collections.abc import Iterable
from typing import Any, assert_never

import msgspec

from stanchion_gateway.dialects.layout import CallableTool, Calls, Layout
from stanchion_gateway.field_errors import bad_field
from stanchion_shared.dialects.description import CallFormat, Slot, Spellings
from stanchion_shared.dialects.notation import JSON
from stanchion_shared.wire.sequences import GrammarSpec

Node = dict[str, Any]

_SPACE_AND_MORE = re.compile(r"(\s+)(\S)")


def layout_grammar(layout: Layout) -> GrammarSpec | None:
    if layout.calls is None and layout.content is None:
        return None
    if layout.content and not (layout.calls or layout.thinking != "none" or layout.wrapper.starts):
        return layout.content.grammar
    root = _answer(layout)
    if layout.thinking != "none":
        root = _after_thinking(layout, root)
    tag = {"type": "structural_tag", "format": root}
    return GrammarSpec("structural_tag", msgspec.json.encode(tag).decode())


def _after_thinking(layout: Layout, answer: Node) -> Node:
    marks, is_open, triggers = layout.reasoning, layout.thinking == "open", layout.thinking_triggers
    before, begin = (_text(""), "") if is_open else (_optional(_text(marks.before)), marks.start)
    text: Node = {"type": "any_text"} | ({"excludes": list(triggers)} if triggers else {})
    thought = {"type": "tag", "begin": begin, "content": text, "end": marks.end}
    closed = _sequence(before, thought, _text(marks.after))
    options = [_sequence(closed if is_open else _optional(closed), answer)]
    if layout.calls and triggers:
        text = text | {"excludes": [*triggers, marks.end]}
        opening = _one_of(each for openings in triggers.values() for each in openings)
        options.append(_sequence(before, _text(begin), text, opening, _calls(layout.calls)))
    return _any_of(options)


def _answer(layout: Layout) -> Node:
    wrapper, options = layout.wrapper, []
    calls = _calls(layout.calls) if layout.calls else _text("")
    if not wrapper.starts:  # then it ends the turn, and not only the content
        calls = _sequence(calls, _optional(_text(wrapper.end)))
    if layout.has_free_text:
        if not wrapper.starts:
            return _free_text(layout, calls)
        options = [_sequence(_one_of(wrapper.starts), _free_text(layout, calls))]
    elif layout.content:
        start = (
            _one_of(wrapper.starts) if wrapper.starts else _optional(_one_of(layout.false_starts))
        )
        options = [_sequence(start, _content(*layout.content), _optional(_text(wrapper.end)))]
    if layout.openings:
        options.append(_sequence(_one_of(layout.openings), calls))
    return _any_of(options)


def _free_text(layout: Layout, calls: Node) -> Node:
    """And calls, once a trigger has come."""
    # Or else thinking could also be read as free text, in which a call may begin.
    is_ambiguous = layout.thinking == "optional" and not layout.wrapper.starts
    excludes = [layout.reasoning.start] if is_ambiguous else []
    triggers = layout.triggers
    if triggers and all(each.startswith(key) for key in triggers for each in triggers[key]):
        rules = [
            [trigger, _sequence(_one_of(each.removeprefix(trigger) for each in openings), calls)]
            for trigger, openings in triggers.items()
        ]
        return {"type": "dispatch", "rules": rules, "loop": False, "excludes": excludes}
    # With a rule for each tool's trigger, the grammar would grow with the square of their number.
    text = {"type": "any_text", "excludes": [*excludes, *triggers]}
    if not triggers:
        return text
    return _sequence(text, _optional(_sequence(_one_of(layout.text_openings), calls)))


def _calls(calls: Calls) -> Node:
    """All that follows an opening."""
    repeated = {
        "type": "tags_with_separator",
        "tags": [_call(calls.format, tool) for tool in calls.tools],
        "separator": calls.format.separator or "",
        "at_least_one": True,
        "stop_after_first": not calls.allows_several,
    }
    closings = [_text(each) for each in calls.format.closings]
    return _sequence(repeated, _any_of(closings + _ways_out(calls)))


def _ways_out(calls: Calls) -> list[Node]:
    """Where only whitespace lies between two calls, writing it must not commit to a second.

    A model that means to go on in prose would be made to call for ever. So the first character of
    its prose is allowed, ends the answer, and is never read.
    """
    separator, closing = calls.format.separator or "", calls.format.closings[0].rstrip()
    between = _SPACE_AND_MORE.match(separator.removeprefix(closing))
    if not (calls.allows_several and separator.startswith(closing) and between):
        return []
    prose = {"type": "regex", "pattern": f"[^\\s{re.escape(between[2])}]?"}
    return [_sequence(_text(closing + between[1]), prose)]


def _call(call_format: CallFormat, tool: CallableTool) -> Node:
    nodes = [_part(part, call_format, tool) for part in call_format.parts]
    begin = ""
    while nodes[0]["type"] == "const_string":
        begin += nodes.pop(0)["value"]
    return {"type": "tag", "begin": begin, "content": _sequence(*nodes), "end": ""}


def _part(part: Slot | Spellings, call_format: CallFormat, tool: CallableTool) -> Node:
    match part:
        case Slot.NAME:
            return _text(tool.name)
        case Slot.ARGUMENTS:
            notation = {} if call_format.notation == JSON else {"notation": call_format.notation}
            return _schema(tool.schema, tool.param) | {"strict": tool.is_strict} | notation
        case Slot.ID if call_format.id_length:
            return {"type": "regex", "pattern": f"[A-Za-z0-9]{{{call_format.id_length}}}"}
        case Slot.ID:
            return {"type": "regex", "pattern": "[A-Za-z0-9_-]{1,40}"}
        case Slot.INDEX:
            return {"type": "regex", "pattern": "[0-9]{1,6}"}
        case _:
            return _one_of(part)


def _content(grammar: GrammarSpec, param: str) -> Node:
    match grammar.kind:
        case "json_schema":
            return _schema(msgspec.json.decode(grammar.source), param)
        case "json_object":
            return _schema({"type": "object", "additionalProperties": True}, param)
        case "regex":
            return {"type": "regex", "pattern": grammar.source}
        case "choice":
            return _one_of(msgspec.json.decode(grammar.source))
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


def _one_of(texts: Iterable[str]) -> Node:
    return _any_of([_text(each) for each in texts] or [_text("")])


def _optional(node: Node) -> Node:
    return node if node == _text("") else {"type": "optional", "content": node}


def _sequence(*elements: Node) -> Node:
    kept = [node for node in elements if node != _text("")] or [_text("")]
    return kept[0] if len(kept) == 1 else {"type": "sequence", "elements": kept}


def _any_of(elements: list[Node]) -> Node:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}
