"""From a JSON schema to a grammar whose every sentence satisfies it."""

from collections.abc import Iterator, Sequence
from typing import Any

from stanchion_grammar.ebnf.alphabet import Alphabet
from stanchion_grammar.ebnf.rules import Pruned, Rule, Rules, Symbol
from stanchion_grammar.ebnf.text_rules import Language, TextRules
from stanchion_grammar.refusal import GrammarError
from stanchion_grammar.regular.dfa import TooLargeError
from stanchion_grammar.schema.arrays import array_rule
from stanchion_grammar.schema.branch import NUMBERS, Branch
from stanchion_grammar.schema.context import Context
from stanchion_grammar.schema.document import Document, Schema, SchemaError
from stanchion_grammar.schema.expansion import Expander
from stanchion_grammar.schema.numbers import number_dfa
from stanchion_grammar.schema.objects import object_rule
from stanchion_grammar.schema.screen import screen
from stanchion_grammar.schema.strings import string_rule
from stanchion_grammar.strict_json import render_json

_NUMBER_KEYWORDS = ("multipleOf", "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


class SchemaTranslator:
    """The schemas of one grammar, such as a request's tools, share their rules."""

    def __init__(self, rules: Rules, plain_text: TextRules, alphabet: Alphabet) -> None:
        self._rules = rules
        self._plain_text = plain_text
        self._strings = TextRules(rules, is_json=True)
        self._alphabet = alphabet

    def translate(self, schema: Any, *, label: str = "$", is_strict: bool = True) -> Rule:
        """Unless `is_strict`, keys have no order, and what would be refused is dropped."""
        document = Document(schema, label, drops_malformed=not is_strict)
        while True:
            try:
                screen(document)
                texts = self._plain_text, self._strings
                root = _Translation(document, self._rules, *texts, is_strict=is_strict).run()
                if fault := Pruned([root], self._alphabet).fault_of(root):
                    raise fault
            except SchemaError as error:
                if is_strict or error.keyword not in error.schema:
                    raise
                del error.schema[error.keyword]
            else:
                return root


class _Translation:
    def __init__(
        self,
        document: Document,
        rules: Rules,
        plain_text: TextRules,
        strings: TextRules,
        *,
        is_strict: bool,
    ) -> None:
        self._document = document
        self._plain_text = plain_text
        self._context = Context(
            document, Expander(document), rules, strings, self._value_rule, is_strict
        )
        self._value_rules: dict[frozenset[int], Rule] = {}
        self._unwritten: list[tuple[Rule, list[Schema]]] = []

    def run(self) -> Rule:
        root = self._value_rule([self._document.root])
        for rule, schemas in self._unwritten:  # which grows meanwhile
            branches, fault = self._context.expander.expand(schemas)
            ways = (symbols for branch in branches for symbols in self._alternatives(branch))
            rule.alternatives = list(dict.fromkeys(ways))
            rule.fault = self._recursion_fault(schemas) if rule.alternatives else fault
        path = self._document.label
        root.fault = root.fault or GrammarError(f"No value satisfies the schema at {path}.")
        return root

    def _value_rule(self, schemas: Sequence[Schema]) -> Rule:
        """Returns at once and writes the rule later, so that recursion ends."""
        distinct = {id(s): s for s in map(self._document.follow, schemas) if s not in (True, {})}
        key = frozenset(distinct)
        if key not in self._value_rules:
            self._value_rules[key] = Rule()
            self._unwritten.append((self._value_rules[key], list(distinct.values())))
        return self._value_rules[key]

    def _recursion_fault(self, schemas: list[Schema]) -> SchemaError | None:
        for schema in schemas:
            if (referrer := self._document.referrer_of(schema)) is not None:
                return self._document.blame(referrer, "$ref", "leads to no value of finite size")
        return None

    def _alternatives(self, branch: Branch) -> Iterator[tuple[Symbol, ...]]:
        if branch.values is not None:
            yield from ((render_json(value),) for value in branch.values)
            return
        yield from ((render_json(value),) for value in branch.constants())
        if branch.kinds & NUMBERS:
            yield (self._number_rule(branch),)
        if "string" in branch.kinds:
            yield '"', string_rule(branch, self._context.strings, self._document)
        # Telling an array or an object from a given one is not worth its cost.
        excluded_types = set(map(type, branch.excluded_values))
        for cause in branch.having("not", "oneOf", "if") if excluded_types & {list, dict} else ():
            yield (Rule(fault=self._document.blame(*cause, "cannot be enforced here")),)
        if "array" in branch.kinds and list not in excluded_types:
            yield "[", array_rule(branch, self._context)
        if "object" in branch.kinds and dict not in excluded_types:
            yield "{", object_rule(branch, self._context)

    def _number_rule(self, branch: Branch) -> Rule:
        causes = branch.having(*_NUMBER_KEYWORDS, "not", "oneOf", "if", "type")
        try:
            rule = self._plain_text.write(Language(number_dfa(branch)))
        except TooLargeError:
            reason = "cannot be enforced over so wide a range"
            raise self._document.blame(*next(causes), reason) from None
        return rule or Rule(fault=self._document.blame(*next(causes), "leaves no possible number"))
