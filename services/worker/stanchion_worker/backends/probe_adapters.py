"""The self-check's model for adapters, and its steps."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.probe_steps import SHORT_PROMPT, VOCAB_SIZE
from stanchion_worker.backends.probes import Model, Probes
from stanchion_worker.operations import AdapterOperations, LowRank, Rows
from stanchion_worker.plan import Chunk, StepPlan

_WIDTH, _INNER = 75, 50
_PARTS = (21, 54)
_RANKS = (5, 24)  # by slot


class AdapterProbes(Probes[Rows]):
    def __init__(self, ops: AdapterOperations[Rows], geometry: Geometry) -> None:
        super().__init__(ops, geometry)
        self._adapting = ops

    def of(self, name: str) -> Iterator[tuple[Model[Rows], int]]:
        ops = self._adapting
        look_up = ops.adapted_lookup(VOCAB_SIZE, _WIDTH)
        swiglu = ops.adapted_swiglu(*(self._projection(_INNER, _WIDTH) for _ in range(2)))
        product = ops.linear(*(self._projection(width, _INNER) for width in _PARTS))
        product = ops.adapted(product, _INNER, _PARTS)
        shapes = [(_WIDTH, VOCAB_SIZE), *[(_INNER, _WIDTH)] * 2, *((x, _INNER) for x in _PARTS)]
        for slot, rank in enumerate(_RANKS, 1):
            updates: list[LowRank | None] = [
                LowRank(self._random(rank, inputs) / 8, self._random(outputs, rank) / rank**0.5)
                for outputs, inputs in shapes
            ]
            updates[-slot] = None
            ops.place_adapter(slot, ops.pack_adapter(updates))

        def apply(found: Rows) -> Rows:
            x = look_up(found)
            return product(ops.logit_rows(swiglu(x)), ops.logit_rows(x))

        yield self._feed(apply, _WIDTH), SHORT_PROMPT


def with_adapters(plans: Iterable[StepPlan]) -> Iterator[StepPlan]:
    """Each token becomes a chunk, and the slots take turns, that of no adapter too."""
    for plan in plans:
        rows = range(len(plan.token_ids))
        chunks = [Chunk(0, 1, [], adapter=(row + 1) % (len(_RANKS) + 1)) for row in rows]
        yield structs.replace(plan, chunks=chunks, logit_rows=[x for x in rows if x % 4 != 3])
