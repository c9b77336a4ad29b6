"""What the rules of arrays and objects are built with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stanchion_grammar.ebnf.rules import Rule, Rules
from stanchion_grammar.ebnf.text_rules import TextRules
from stanchion_grammar.schema.document import Document, Schema
from stanchion_grammar.schema.expansion import Expander


@dataclass(frozen=True)
class Context:
    document: Document
    expander: Expander
    rules: Rules
    strings: TextRules
    value_rule: Callable[[Sequence[Schema]], Rule]  # for the values that satisfy all of them
    is_strict: bool
