"""What a continued final message means for the rest of its answer."""

import re

from stanchion_gateway.dialects.layout import THINKING_END, THINKING_START, Layout

_JSON_SPACING = re.compile(
    r"""
    (?P<kept> "(?:[^"\\]|\\.)*+ (?:"|\\?\Z)       # a string, perhaps unfinished
      | (?! true|false|null ) [\w.+-]+            # or a number and the space that ends it
        [ \t\r\n]+ (?=[\w.+-]|\Z) )
    | (?P<separator> [,:] ) (?!\Z) [ \t\r\n]*
    | (?P<bare> [\w.+-]+ )
    | [ \t\r\n]+
    """,
    re.VERBOSE | re.DOTALL,
)


def split_thinking(message: str) -> tuple[bool, str]:
    """Whether a message stops inside its thinking, and how much of the answer it holds."""
    if THINKING_END in message and not message.lstrip().startswith(("{", "[")):
        return False, message.rpartition(THINKING_END)[2].lstrip("\n")
    is_thinking = message.lstrip().startswith(THINKING_START)
    return is_thinking, "" if is_thinking else message


def as_grammar_reads(layout: Layout, *, is_json: bool) -> str:
    """The answer's start, with JSON spaced as our grammars space it, however the client did."""
    start = layout.answer_start
    if not is_json or start.startswith(tuple(layout.openings)):
        return start
    return _JSON_SPACING.sub(_respace, start)


def _respace(match: re.Match[str]) -> str:
    return f"{match['separator']} " if match["separator"] else match["kept"] or match["bare"] or ""
