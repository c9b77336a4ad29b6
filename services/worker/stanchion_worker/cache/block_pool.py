"""The KV cache's blocks, and the tree of prefixes that they hold.

A block joins the tree with its first computed token, as a child of the block before it. Full
blocks are shared. A block that matches only in part is reused by copying that part, so a hit is
exact to the token. Matching compares tokens, not hashes, so it cannot be fooled by a collision.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from stanchion_shared.wire.hashing import ROUTING_TOKENS, extend_hash, root_hash
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.plan import BlockCopy

_by_tokens = attrgetter("token_ids")


@dataclass(eq=False, slots=True)
class Node:
    """A place in the tree. One that is not a block is the root of one salt's prefixes."""

    last_hash: bytes = b""  # the routing hash of the longest prefix that ends here or above
    children: list["Block"] = field(default_factory=list)  # sorted by their tokens


@dataclass(eq=False, slots=True, kw_only=True)
class Block(Node):
    id: int
    num_holders: int = 1
    parent: Node | None = None  # None until a token in it has been published
    token_ids: tuple[int, ...] = ()  # those published
    hashes: list[bytes] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Hit:
    shared: list[Block]
    partial: Block | None  # matches for the tokens after `shared`, up to `num_tokens`
    num_tokens: int


@dataclass(slots=True)
class BlockTable:
    salt: str
    blocks: list[Block]
    ids: list[int]
    num_published: int


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int, model: str, *, caches: bool) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.caches = caches
        self.journal = HashJournal()
        self._model = model
        self._roots: dict[bytes, Node] = {}
        # A stack with the lowest id on top: memory that is never needed is never touched.
        self._empty_ids = list(reversed(range(num_blocks)))
        # Cached and not held, least recently used first. A child always precedes its parent.
        self._evictable: OrderedDict[Block, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._empty_ids) + len(self._evictable)

    def match(self, salt: str, token_ids: Sequence[int], limit: int, alignment: int = 1) -> Hit:
        """Finds the longest cached prefix of at most `limit` tokens, in units of `alignment`."""
        shared: list[Block] = []
        node = self._roots.get(root_hash(self._model, salt))
        while node is not None:
            start = len(shared) * self.block_size
            wanted = tuple(token_ids[start : min(start + self.block_size, limit)])
            child, num_common = _closest_child(node, wanted)
            if child is None or num_common < self.block_size:
                num_tokens = start + num_common
                if excess := num_tokens % alignment:
                    return self.match(salt, token_ids, num_tokens - excess)
                return Hit(shared, child, num_tokens)
            shared.append(child)
            node = child
        return Hit([], None, 0)

    def acquire(
        self, salt: str, hit: Hit, num_tokens: int, num_spare: int
    ) -> tuple[BlockTable, BlockCopy | None] | None:
        """Makes a table with room for `num_tokens`, if that leaves `num_spare` blocks free."""
        num_revived = sum(block.num_holders == 0 for block in hit.shared)
        num_new = self._blocks_for(num_tokens) - len(hit.shared)
        if num_revived + num_new + num_spare > self.num_free:
            return None
        for block in hit.shared:
            self._hold(block)
        if hit.partial is not None and hit.partial in self._evictable:
            self._evictable.move_to_end(hit.partial)
        num_shared = len(hit.shared) * self.block_size
        table = BlockTable(salt, list(hit.shared), [block.id for block in hit.shared], num_shared)
        self.grow(table, num_tokens)
        # The source may just have been evicted. Its contents outlast that: a step copies first.
        if hit.partial is None or hit.partial.id == table.ids[len(hit.shared)]:
            return table, None
        copy = BlockCopy(hit.partial.id, table.ids[len(hit.shared)], hit.num_tokens - num_shared)
        return table, copy

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        num_new = self._blocks_for(num_tokens) - len(table.blocks)
        if num_new > self.num_free:
            return False
        for _ in range(num_new):
            if not self._empty_ids:
                self._discard(next(iter(self._evictable)))
            block = Block(id=self._empty_ids.pop())
            table.blocks.append(block)
            table.ids.append(block.id)
        return True

    def publish(self, table: BlockTable, token_ids: Sequence[int], num_computed: int) -> None:
        """Lets other sequences reuse the first `num_computed` tokens, which must be computed."""
        while self.caches and table.num_published < num_computed:
            index = table.num_published // self.block_size
            start = index * self.block_size
            end = min(start + self.block_size, num_computed)
            block = table.blocks[index]
            if block.parent is None:
                block.parent = table.blocks[index - 1] if index else self._root(table.salt)
                block.last_hash = block.parent.last_hash
            else:
                _unlink(block, block.parent)
            block.token_ids = tuple(token_ids[start:end])
            insort(block.parent.children, block, key=_by_tokens)
            self._hash(block, token_ids, table.num_published, end)
            table.num_published = end
            if end - start == self.block_size and (twin := self._deduplicate(block, block.parent)):
                self._hold(twin)
                table.blocks[index], table.ids[index] = twin, twin.id

    def release(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):
            block.num_holders -= 1
            if block.num_holders > 0:
                continue
            if block.parent is None:
                self._empty_ids.append(block.id)
                continue
            is_full = len(block.token_ids) == self.block_size
            if is_full or self._deduplicate(block, block.parent) is None:
                self._evictable[block] = None
        table.blocks, table.ids = [], []

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _root(self, salt: str) -> Node:
        key = root_hash(self._model, salt)
        return self._roots.setdefault(key, Node(key))

    def _hold(self, block: Block) -> None:
        block.num_holders += 1
        self._evictable.pop(block, None)

    def _hash(self, block: Block, token_ids: Sequence[int], start: int, end: int) -> None:
        for run in range(start // ROUTING_TOKENS, end // ROUTING_TOKENS):
            run_ids = token_ids[run * ROUTING_TOKENS : (run + 1) * ROUTING_TOKENS]
            block.last_hash = extend_hash(block.last_hash, run_ids)
            block.hashes.append(block.last_hash)
            self.journal.add(block.last_hash)

    def _deduplicate(self, block: Block, parent: Node) -> Block | None:
        """For a block that will not grow: returns a sibling that replaces it, if there is one.

        Otherwise the block stays, and a sibling that is only a beginning of it goes.
        """
        siblings = parent.children
        index = bisect_left(siblings, block.token_ids, key=_by_tokens)
        for other in siblings[index : index + 2]:
            if other is not block and _starts_with(other, block):
                self._discard(block)
                return other
        if index and siblings[index - 1].num_holders == 0:
            shorter = siblings[index - 1]
            if _starts_with(block, shorter):
                self._discard(shorter)
        return None

    def _discard(self, block: Block) -> None:
        """Takes a childless block out of the tree and empties it."""
        if (parent := block.parent) is not None:
            _unlink(block, parent)
            if not parent.children and not isinstance(parent, Block):
                del self._roots[parent.last_hash]
        for routing_hash in block.hashes:
            self.journal.remove(routing_hash)
        self._evictable.pop(block, None)
        self._empty_ids.append(block.id)


def _closest_child(node: Node, wanted: tuple[int, ...]) -> tuple[Block | None, int]:
    """In sorted order, the longest common prefix is always with one of the two neighbours."""
    index = bisect_left(node.children, wanted, key=_by_tokens)
    best, num_best = None, 0
    for child in reversed(node.children[max(index - 1, 0) : index + 1]):
        if wanted and child.token_ids == wanted:
            return child, len(wanted)
        pairs = list(zip(child.token_ids, wanted, strict=False))
        num_common = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        if num_common > num_best:
            best, num_best = child, num_common
    return best, num_best


def _starts_with(block: Block, prefix: Block) -> bool:
    return block.token_ids[: len(prefix.token_ids)] == prefix.token_ids


def _unlink(block: Block, parent: Node) -> None:
    start = bisect_left(parent.children, block.token_ids, key=_by_tokens)
    del parent.children[parent.children.index(block, start)]
