"""Saved recurrent states, in a radix tree of the prefixes that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stanchion_shared.prefixes import common_length
from stanchion_shared.wire.hashing import PrefixKey


@dataclass(eq=False, slots=True)
class Prefix:
    """The tokens up to `end`. Its own are those that follow its parent's."""

    key: PrefixKey
    end: int = 0
    token_ids: list[int] = field(default_factory=list)
    parent: "Prefix | None" = None
    children: dict[int, "Prefix"] = field(default_factory=dict)  # by their first token
    slot: list[int] | None = None  # the blocks of its snapshot, if it has one
    num_holders: int = 0
    is_wanted: bool = False  # if not, its snapshot is expendable
    routing_hash: bytes | None = None  # of its snapshot's last whole run of tokens


class SnapshotTree:
    def __init__(self) -> None:
        self.roots: dict[PrefixKey, Prefix] = {}

    def path(self, key: PrefixKey, token_ids: Sequence[int], limit: int) -> Iterator[Prefix]:
        """The prefixes of the first `limit` tokens, shortest first."""
        node = self.roots.get(key)
        while node is not None:
            yield node
            start = node.end
            node = node.children.get(token_ids[start]) if start < limit else None
            if node and list(token_ids[start : min(node.end, limit)]) != node.token_ids:
                return

    def insert(self, key: PrefixKey, token_ids: Sequence[int], end: int) -> Prefix:
        """Finds or adds `token_ids[:end]`."""
        self.roots.setdefault(key, Prefix(key))
        *_, node = self.path(key, token_ids, end)
        rest = list(token_ids[node.end : end])
        if rest and (rival := node.children.get(rest[0])):
            num_common = common_length(rival.token_ids, rest, len(rest))
            node = _add_child(node, rest[:num_common])
            rest, rival.token_ids = rest[num_common:], rival.token_ids[num_common:]
            rival.parent, node.children[rival.token_ids[0]] = node, rival
        return _add_child(node, rest) if rest else node

    def prune(self, node: Prefix) -> None:
        """Removes it and its ancestors, as far as they lead to no snapshot."""
        while node.slot is None and not node.children:
            if node.parent is None:
                del self.roots[node.key]
                return
            del node.parent.children[node.token_ids[0]]
            node = node.parent


def _add_child(parent: Prefix, token_ids: list[int]) -> Prefix:
    child = Prefix(parent.key, parent.end + len(token_ids), token_ids, parent)
    parent.children[token_ids[0]] = child
    return child
