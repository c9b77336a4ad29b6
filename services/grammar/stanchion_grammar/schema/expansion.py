"""Multiplies out `allOf`, `$ref`, `anyOf`, `oneOf`, `if` and `not` into a list of branches.

Only one level of the value is expanded. Its members and items are expanded when their turn
comes, so a recursive schema needs no special care.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stanchion_grammar.schema.branch import (
    ALL_KINDS,
    NUMBER_KEYWORDS,
    NUMBERS,
    STRING_KEYWORDS,
    Branch,
    Part,
    kinds_of,
)
from stanchion_grammar.schema.document import Document, Schema, SchemaError
from stanchion_grammar.schema.negation import Avoids, Fails, Way, ways_to_fail
from stanchion_grammar.schema.validation import Validator

_MAX_BRANCHES = 1000
_MAX_CHOICES = 20_000
_MAX_COMPARED_DEPTH = 3

_KEYWORDS_BY_KINDS = {
    frozenset({"object"}): {
        *("additionalProperties", "dependencies", "dependentRequired", "dependentSchemas"),
        *("maxProperties", "minProperties", "patternProperties", "properties", "propertyNames"),
        *("required", "unevaluatedProperties"),
    },
    frozenset({"array"}): {
        *("contains", "items", "maxItems", "minItems", "prefixItems", "unevaluatedItems"),
        "uniqueItems",
    },
    frozenset({"string"}): set(STRING_KEYWORDS),
    NUMBERS: set(NUMBER_KEYWORDS),
}

_Cause = tuple[Part, str]  # a schema and its keyword


class Expansion(NamedTuple):
    branches: list[Branch]
    fault: SchemaError | None  # what ended the last branch that led nowhere


@dataclass(frozen=True)
class _Partial:
    """A branch, and the choices and negations that it has yet to deal with."""

    branch: Branch
    choices: tuple[tuple[list[Way], _Cause], ...] = ()
    negations: tuple[tuple[Schema, _Cause], ...] = ()


class Expander:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.validator = Validator(document)
        self._expansions: dict[tuple[bool, tuple[int, ...]], Expansion] = {}
        self._ways_to_fail: dict[int, list[Way]] = {}

    def expand(self, schemas: Sequence[Schema], *, is_superset: bool = False) -> Expansion:
        """Every value of the branches satisfies all of `schemas`.

        A superset errs the other way: it skips negations, and has every value that does.
        """
        key = is_superset, tuple(map(id, schemas))
        if key not in self._expansions:
            self._expansions[key] = _Search(self, schemas, is_superset).run()
        return self._expansions[key]

    def ways_to_fail(self, branch: Branch, schema: Schema) -> list[Way]:
        """Few if it can, because each negation multiplies the branches."""
        if self._rules_out(branch, schema, _MAX_COMPARED_DEPTH):
            return [[]]
        if isinstance(schema, bool):
            return []
        if branch.kinds == {"object"} and (declared := branch.declared_keys()):
            mentioned = {*declared, *branch.required_keys()}
            for part in self._conjuncts(schema):
                for key in part.get("required", ()):
                    if key not in mentioned:  # it would hardly have been written anyway
                        return [[self.document.absence(key, part, "required")]]
            for part in self._conjuncts(schema):
                for key in declared:
                    if self._is_tag(branch, part, key, _MAX_COMPARED_DEPTH):
                        return [[self.document.presence([key], part, "properties")]]
        if id(schema) not in self._ways_to_fail:
            self._ways_to_fail[id(schema)] = list(ways_to_fail(schema, self.document))
        return self._ways_to_fail[id(schema)]

    def _rules_out(self, branch: Branch, schema: Schema, depth: int) -> bool:
        """True only if no value of `branch` satisfies `schema`."""
        if isinstance(schema, bool):
            return not schema
        if branch.values is not None:
            return not any(self.validator.accepts(value, schema) for value in branch.values)
        required = branch.required_keys() if branch.kinds == {"object"} else []
        for part in self._conjuncts(schema):
            if not branch.kinds & kinds_of(part):
                return True
            if any(self._is_tag(branch, part, key, depth) for key in required):
                return True
            for options in (part[keyword] for keyword in ("anyOf", "oneOf") if keyword in part):
                if all(self._rules_out(branch, option, depth) for option in options):
                    return True
        return False

    def _is_tag(self, branch: Branch, part: Part, key: str, depth: int) -> bool:
        """True only if `key` can be written, and then no value of `branch` satisfies `part`."""
        theirs = Branch((part,)).schemas_of_key(key)
        if depth == 0 or not theirs:
            return False
        ours = self.expand(branch.schemas_of_key(key), is_superset=True).branches
        return bool(ours) and all(
            any(self._rules_out(option, schema, depth - 1) for schema in theirs) for option in ours
        )

    def _conjuncts(self, schema: Schema) -> Iterator[Part]:
        if isinstance(schema, dict):
            yield schema
            for inner in _always_applied(schema, self.document):
                yield from self._conjuncts(inner)


class _Search:
    def __init__(self, expander: Expander, schemas: Sequence[Schema], is_superset: bool) -> None:
        self._expander = expander
        self._document = expander.document
        self._schemas = schemas
        self._is_superset = is_superset
        self._fault: SchemaError | None = None

    def run(self) -> Expansion:
        branches: list[Branch] = []
        num_choices = 0
        stack = [self._follow(_Partial(Branch()), list(self._schemas), None)]
        while stack:
            if (partial := stack.pop()) is None:
                continue
            if partial.branch.values is not None:
                branches.append(partial.branch)
                continue
            if partial.choices:
                ways, cause = partial.choices[0]
                partial = replace(partial, choices=partial.choices[1:])
            elif self._is_superset:
                branches.append(partial.branch)
                continue
            elif partial.negations:
                (schema, cause), branch = partial.negations[0], _with_implied_type(partial.branch)
                ways = self._expander.ways_to_fail(branch, schema)
                partial = _Partial(branch, (), partial.negations[1:])
            else:
                branches.append(_with_implied_type(partial.branch))
                continue
            num_choices += len(ways) if len(ways) > 1 else 0
            if num_choices > _MAX_CHOICES or len(branches) > _MAX_BRANCHES:
                raise self._document.blame(*cause, "cannot be enforced: it makes too many cases")
            followed = [self._follow(partial, way, cause) for way in ways]
            if not any(followed):
                reason = "rules out every value, or those it leaves cannot be told from the rest"
                self._fault = self._document.blame(*cause, reason)
            stack += reversed(followed)
        return Expansion(branches, self._fault)

    def _follow(self, partial: _Partial, way: Way, cause: _Cause | None) -> _Partial | None:
        """Adds all that needs no choice. None if that leaves no value."""
        branch, choices, negations = partial.branch, [*partial.choices], [*partial.negations]
        goals = [(goal, cause) for goal in reversed(way)]
        while goals:
            goal, cause = goals.pop()
            if isinstance(goal, Fails):
                assert cause is not None, "only a keyword can negate"
                negations.append((goal.schema, cause))
            elif isinstance(goal, Avoids):
                branch = replace(
                    branch,
                    kinds=branch.kinds - goal.kinds,
                    excluded_values=branch.excluded_values + goal.values,
                    excluded_patterns=branch.excluded_patterns + goal.patterns,
                )
            elif isinstance(goal, dict) and not branch.includes(goal):
                if "enum" in goal or "const" in goal:
                    return self._list_values(goal)
                kinds = branch.kinds & kinds_of(goal)
                branch = replace(branch, parts=(*branch.parts, goal), kinds=kinds)
                inner = _always_applied(goal, self._document)
                goals += ((s, (goal, "allOf" if "allOf" in goal else "$ref")) for s in inner[::-1])
                choices += self._choices(goal)
                if "not" in goal:
                    negations.append((goal["not"], (goal, "not")))
                cause = goal, "type"
            if goal is False or not branch.kinds:
                self._fault = cause and self._document.blame(*cause, "leaves no possible value")
                return None
        return _Partial(branch, tuple(choices), tuple(negations))

    def _list_values(self, part: Part) -> _Partial | None:
        """Where the values can be listed, the validator enforces every keyword exactly."""
        keyword = "const" if "const" in part else "enum"
        listed: list[Any] = [part["const"]] if keyword == "const" else part["enum"]
        accepts = self._expander.validator.accepts
        values = tuple(v for v in listed if all(accepts(v, schema) for schema in self._schemas))
        if not values:
            reason = "has no value that the rest of the schema allows" if listed else "is empty"
            self._fault = self._document.blame(part, keyword, reason)
            return None
        return _Partial(Branch(values=values))

    def _choices(self, part: Part) -> Iterator[tuple[list[Way], _Cause]]:
        if "anyOf" in part:
            yield [[option] for option in part["anyOf"]], (part, "anyOf")
        if "oneOf" in part:
            failures = [Fails(option) for option in part["oneOf"]]
            ways: list[Way] = [
                [option, *failures[:index], *failures[index + 1 :]]
                for index, option in enumerate(part["oneOf"])
            ]
            yield ways, (part, "oneOf")
        if "if" in part and ("then" in part or "else" in part):
            then, otherwise = part.get("then", True), part.get("else", True)
            yield [[part["if"], then], [Fails(part["if"]), otherwise]], (part, "if")
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            for key, need in part.get(keyword, {}).items():
                keys, schema = ([key, *need], True) if isinstance(need, list) else ([key], need)
                absent = self._document.absence(key, part, keyword)
                present = self._document.presence(keys, part, keyword)
                yield [[absent], [present, schema]], (part, keyword)


def _always_applied(part: Part, document: Document) -> list[Schema]:
    target = [document.targets[part["$ref"]]] if "$ref" in part else []
    return [*target, *part.get("allOf", ())]


def _with_implied_type(branch: Branch) -> Branch:
    """Whoever writes `properties` and no `type` wants an object, though any number would pass."""
    if branch.kinds != ALL_KINDS:
        return branch
    used = {keyword for part in branch.parts for keyword in part}
    implied = [kinds for kinds, keywords in _KEYWORDS_BY_KINDS.items() if used & keywords]
    return replace(branch, kinds=frozenset().union(*implied)) if implied else branch
