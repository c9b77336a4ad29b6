"""Has xgrammar read a Lark grammar, once the parts that it would loosen are ruled out."""

import re

import xgrammar

from stanchion_grammar.refusal import GrammarError, shorten
from stanchion_grammar.regular.syntax import RegexError, parse
from stanchion_grammar.regular.tree import has_assertion, without_anchors

# Strings and comments are matched only to be skipped.
_TOKEN = re.compile(
    r'"(?:[^"\\\n]|\\.)*"|//.*|#.*|/(?P<regex>(?:[^/\\\n]|\\.)+)/|%(?P<directive>\w+)'
)


def lark_to_gbnf(text: str) -> str:
    for token in _TOKEN.finditer(text):
        if token["directive"] not in (None, "ignore", "import"):
            raise GrammarError(f"The Lark directive {shorten(token[0])} is not supported.")
        if token["regex"] is not None:
            subject = f"The regex {shorten(token[0])} in the Lark grammar"
            try:
                if has_assertion(without_anchors(parse(token["regex"]))):
                    raise GrammarError(f"{subject} cannot be enforced: it looks around itself.")
            except RegexError as error:
                raise GrammarError(f"{subject} {error}.") from None
    return str(xgrammar.Grammar.from_lark(text))
