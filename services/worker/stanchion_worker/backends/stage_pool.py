"""One set of block tables serves every rank, though stages may differ in what they cache.

The engine numbers the blocks of the whole model. A stage has memory of its own for each number,
and its backend is told only of the groups and states that the stage has.
"""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from stanchion_worker.backends.base import Geometry
from stanchion_worker.operations import CacheNeeds
from stanchion_worker.plan import BlockCopy, Chunk, StateWrite, StepPlan
from stanchion_worker.runner import GroupShape
from stanchion_worker.shard import Shard


class StagePool:
    def __init__(self, geometry: Geometry, stages: Sequence[CacheNeeds], shard: Shard) -> None:
        """`geometry` is this rank's. All ranks must get here, since their sizes may differ."""
        layouts = geometry.lay_out(stages, lambda size: -shard.least(-size))
        layout = layouts[shard.stage]
        specs = list(dict.fromkeys(spec for stage in stages for spec in stage.layers))
        sizes = zip(layout.block_sizes, specs, strict=True)
        self.groups = tuple(GroupShape(n, x.window, x.cross_length) for n, x in sizes)  # all
        self.blocks_per_state = max(each.blocks_per_state for each in layouts)

        self._own_groups = [specs.index(spec) for spec in dict.fromkeys(geometry.layers)]
        own_sizes = tuple(layout.block_sizes[group] for group in self._own_groups)
        self._layout = replace(layout, block_sizes=own_sizes)
        self.geometry = replace(geometry, agreed_layout=self._layout)
        self._has_all = (
            self._own_groups == list(range(len(specs)))
            and layout.blocks_per_state == self.blocks_per_state
        )

    def own_part(self, plan: StepPlan) -> StepPlan:
        if self._has_all:
            return plan
        copies = plan.copies
        if not self._layout.is_shared:  # a lone group counts tokens, and another's may be more
            (size,) = self._layout.block_sizes
            copies = [BlockCopy(x.source, x.destination, min(x.num_tokens, size)) for x in copies]
        chunks = [self._own_chunk(chunk) for chunk in plan.chunks]
        return structs.replace(plan, chunks=chunks, copies=copies)

    def _own_chunk(self, chunk: Chunk) -> Chunk:
        first, *further = [chunk.table(group) for group in self._own_groups] or [[]]
        chunk = structs.replace(chunk, block_table=first, further_tables=tuple(further))
        if not (count := self._layout.blocks_per_state):
            return structs.replace(chunk, state=None, state_writes=())
        state = chunk.state and chunk.state[:count]
        writes = tuple(StateWrite(x.end, x.slot[:count]) for x in chunk.state_writes)
        return structs.replace(chunk, state=state, state_writes=writes)
