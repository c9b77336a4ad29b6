"""A group of cross-attention layers, which keep an encoder's output, whole or not at all."""

import sys
from dataclasses import dataclass, field
from functools import partial

from stanchion_shared.wire.hashing import PrefixKey
from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.cache.return_points import ReturnPoints


@dataclass(eq=False, slots=True)
class EncoderOutput:
    """The blocks for one input, which all sequences with its key share."""

    key: PrefixKey
    ids: list[int]
    journal: HashJournal
    num_holders: int = 1
    is_filled: bool = False

    def mark_filled(self) -> None:
        self.is_filled = True
        self.journal.add(self.key, self.key.root_hash())


@dataclass(eq=False, slots=True)
class CrossTable:
    """One sequence's hold on an output. See `GroupTable` for what each method promises."""

    group: "CrossGroup"
    key: PrefixKey
    num_cached_tokens: int
    output: EncoderOutput | None

    @property
    def ids(self) -> list[int]:
        return self.output.ids if self.output else []

    def num_revived(self) -> int:
        return len(self.ids) if self.output and not self.output.num_holders else 0

    def num_lacking(self, num_tokens: int) -> int:
        return self.group.num_blocks - len(self.ids)

    def hold(self) -> None:
        if self.output:
            self.output.num_holders += 1
        for block_id in self.ids:
            self.group.pool.revive(block_id)

    def claim(self, points: ReturnPoints) -> None:
        """It holds all that they need."""

    def grow(self, num_tokens: int) -> int:
        self.output = self.output or self.group.open(self.key)
        return sys.maxsize

    def release(self, points: ReturnPoints) -> None:
        if self.output:
            self.group.let_go(self.output)
        self.output = None


@dataclass(frozen=True)
class CrossGroup:
    pool: BlockPool
    journal: HashJournal
    num_blocks: int  # of one output
    keeps_outputs: bool = True
    outputs: dict[PrefixKey, EncoderOutput] = field(default_factory=dict)

    def match(self, key: PrefixKey, limit: int) -> CrossTable:
        """One that must wait for the encoder starts with no hit, whose copy no step would make."""
        output = self.outputs.get(key)
        return CrossTable(self, key, limit if output and output.is_filled else 0, output)

    def open(self, key: PrefixKey) -> EncoderOutput:
        ids = [self.pool.take() for _ in range(self.num_blocks)]
        self.outputs[key] = EncoderOutput(key, ids, self.journal)
        return self.outputs[key]

    def let_go(self, output: EncoderOutput) -> None:
        output.num_holders -= 1
        if output.num_holders:
            return
        if output.is_filled and self.keeps_outputs:
            for block_id in output.ids:
                self.pool.keep(block_id, partial(self._evict, output, block_id))
        else:
            self._evict(output)

    def _evict(self, output: EncoderOutput, taken_id: int | None = None) -> None:
        for block_id in output.ids:
            if block_id != taken_id:
                self.pool.empty(block_id)
        del self.outputs[output.key]
        if output.is_filled:
            self.journal.remove(output.key, output.key.root_hash())
