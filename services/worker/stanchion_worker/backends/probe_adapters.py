"""The self-check's model for adapters, and its steps."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.probe_steps import SHORT_PROMPT, VOCAB_SIZE
from stanchion_worker.backends.probes import Model, Probes
from stanchion_worker.operations import AdapterOperations, FeedForward, LowRank, Router, Rows
from stanchion_worker.plan import Chunk, StepPlan

_WIDTH, _INNER = 75, 50
_PARTS = (21, 54)
_RANKS = (5, 24)  # by slot
_NUM_EXPERTS = 4
_EXPERT_SHAPES = [
    (_NUM_EXPERTS, _WIDTH),
    *[(_INNER, _WIDTH)] * 2 * _NUM_EXPERTS,
    *[(_WIDTH, _INNER)] * _NUM_EXPERTS,
]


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
        mixture = None
        if "experts" in (self._geometry.operations or ["experts"]):
            router = Router(weight=self._random(_NUM_EXPERTS, _WIDTH) / 8, num_chosen=2)
            mixture = ops.adapt_experts(
                ops.experts(router, [self._expert() for _ in range(_NUM_EXPERTS)])
            )
        for slot, rank in enumerate(_RANKS, 1):
            updates = [self._update(rank, *shape) for shape in shapes + _EXPERT_SHAPES]
            updates[len(shapes) - slot] = updates[-slot] = None
            ops.place_adapter(slot, ops.pack_adapter(updates[: None if mixture else len(shapes)]))

        def apply(found: Rows) -> Rows:
            x = look_up(found)
            return product(ops.logit_rows(swiglu(x)), ops.logit_rows(x))

        yield self._feed(apply, _WIDTH), SHORT_PROMPT
        if mixture:
            yield self._feed(mixture, _WIDTH, _WIDTH), SHORT_PROMPT

    def _expert(self) -> FeedForward:
        gate, up = (self._projection(_INNER, _WIDTH) for _ in range(2))
        return FeedForward(gate, up, self._projection(_WIDTH, _INNER))

    def _update(self, rank: int, num_outputs: int, num_inputs: int) -> LowRank | None:
        """Of values that any backend holds exactly, since a rounding could tip a router."""
        down, up = self._random(rank, num_inputs) / 8, self._random(num_outputs, rank) / rank**0.5
        return LowRank(down.bfloat16().float(), up.bfloat16().float())


def with_adapters(plans: Iterable[StepPlan]) -> Iterator[StepPlan]:
    """Each token becomes a chunk, and the slots take turns, that of no adapter too."""
    for plan in plans:
        rows = range(len(plan.token_ids))
        chunks = [Chunk(0, 1, [], adapter=(row + 1) % (len(_RANKS) + 1)) for row in rows]
        yield structs.replace(plan, chunks=chunks, logit_rows=[x for x in rows if x % 4 != 3])
