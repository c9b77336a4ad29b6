"""The strings that a branch allows."""

import contextlib
import itertools
from collections.abc import Iterator

from stanchion_grammar.ebnf.rules import Rule
from stanchion_grammar.ebnf.text_rules import Language, TextRules, has_assertion
from stanchion_grammar.regular.determinise import possibly_matched
from stanchion_grammar.regular.dfa import TooLargeError, one_of
from stanchion_grammar.regular.syntax import parse
from stanchion_grammar.regular.tree import ANYTHING, DOLLAR, END, START, Chars, Concat, Node
from stanchion_grammar.schema.branch import Branch
from stanchion_grammar.schema.document import Document, SchemaError
from stanchion_grammar.schema.string_formats import FORMATS, UNENFORCEABLE_FORMATS

_KEYWORDS = ("pattern", "format", "minLength", "maxLength", "not", "oneOf", "if")


def string_rule(branch: Branch, text: TextRules, document: Document) -> Rule:
    """Covers what follows the opening quote."""
    try:
        language = string_language(branch, text, document)
        return (language and text.write(language)) or Rule(
            fault=blame_string(branch, document, "leaves no possible string")
        )
    except TooLargeError:
        with contextlib.suppress(TooLargeError):
            if (pattern := _lone_pattern(branch)) is not None:
                return text.from_tree(parse(pattern))
        raise blame_string(
            branch, document, "cannot be enforced: it needs too many states"
        ) from None


def string_language(branch: Branch, text: TextRules, document: Document) -> Language | None:
    """The first reading of the patterns and formats that leaves a string, if any does."""
    for part, keyword in branch.having("format"):
        if part[keyword] in UNENFORCEABLE_FORMATS:
            raise document.blame(part, keyword, f"cannot be enforced for '{part[keyword]}'")
    limits = Language(Language().dfa, *branch.size_limits("Length"))
    if excluded := [value for value in branch.excluded_values if isinstance(value, str)]:
        limits &= Language(limits.dfa - one_of(excluded))
    for pattern in branch.excluded_patterns:
        limits &= Language(limits.dfa - possibly_matched(searching(parse(pattern))))

    readings = [list(_readings(parse(pattern))) for pattern in branch.all_of("pattern")]
    readings += [list(map(parse, FORMATS[f])) for f in branch.all_of("format") if f in FORMATS]
    for nodes in itertools.product(*readings):
        language = limits
        for node in nodes:
            language &= Language.matching(node, has_fallback=_lone_pattern(branch) is not None)
        if text.write(language) is not None:
            return language
    return None


def blame_string(branch: Branch, document: Document, reason: str) -> SchemaError:
    causes = list(branch.having(*_KEYWORDS))
    others = dict.fromkeys(f"'{keyword}'" for _, keyword in causes[1:])
    return document.blame(*causes[0], f"with {' and '.join(others)} {reason}" if others else reason)


def searching(node: Node) -> Node:
    """A pattern may match anywhere in a string, unless it is anchored."""
    items = node.items if isinstance(node, Concat) else (node,)
    before = () if items[:1] == (START,) else (ANYTHING,)
    after = () if items[-1:] in ((DOLLAR,), (END,)) else (ANYTHING,)
    return Concat((*before, *items, *after))


def _readings(node: Node) -> Iterator[Node]:
    """Who writes `[0-9]{5}` means all of the string. Who writes `@` or `\\S` means some of it."""
    items = node.items if isinstance(node, Concat) else (node,)
    if not has_assertion(node) and not all(isinstance(item, Chars) for item in items):
        yield node
    yield searching(node)


def _lone_pattern(branch: Branch) -> str | None:
    """The pattern, if nothing else constrains the string."""
    causes = list(branch.having(*_KEYWORDS[:4]))
    if len(causes) > 1 or branch.excluded_values or branch.excluded_patterns:
        return None
    return causes[0][0].get("pattern") if causes else None
