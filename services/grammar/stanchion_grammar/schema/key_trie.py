"""The keys that may come next in an object, as rules that read a common prefix once.

With an alternative for each optional key, the matcher would follow all of them at once, and
xgrammar would take minutes over a thousand.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from stanchion_grammar.ebnf.rules import Alternative, Rule


@dataclass(frozen=True)
class KeyTrie:
    """Never changed: the trie for a later position shares most of the last one's rules."""

    edges: dict[str, tuple[str, "KeyTrie | Alternative"]] = field(
        default_factory=dict
    )  # by first char

    def with_key(self, label: str, tail: Alternative) -> "KeyTrie":
        """No label may be a prefix of another, which a closing quote ensures."""
        if label[0] not in self.edges:
            return KeyTrie({**self.edges, label[0]: (label, tail)})
        other, below = self.edges[label[0]]
        pairs = zip(label, other, strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if shared < len(other) or not isinstance(below, KeyTrie):
            below = KeyTrie({other[shared]: (other[shared:], below)})
        edge = label[:shared], below.with_key(label[shared:], tail)
        return KeyTrie({**self.edges, label[0]: edge})

    @cached_property
    def rule(self) -> Rule:
        return Rule(self.alternatives())

    def alternatives(self) -> list[Alternative]:
        return [
            (label, below.rule) if isinstance(below, KeyTrie) else (label, *below)
            for label, below in self.edges.values()
        ]
