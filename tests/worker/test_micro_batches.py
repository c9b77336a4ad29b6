import random

import pytest

from stanchion_worker.backends.slots import positions_of
from stanchion_worker.micro_batches import cut
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan


def plan_of(lengths, logit_rows):
    """A token's id is its row, and a chunk's table is its index."""
    chunks = [Chunk(7 * i, length, [i], ([-i],)) for i, length in enumerate(lengths)]
    return StepPlan(list(range(sum(lengths))), chunks, [BlockCopy(0, 1, 5)], logit_rows)


def tokens_of(plans):
    """Each with its tables and its position, in the order of computation."""
    for plan in plans:
        tables = [
            (x.block_table, x.further_tables) for x in plan.chunks for _ in range(x.num_tokens)
        ]
        yield from zip(tables, positions_of(plan.chunks), plan.token_ids, strict=True)


@pytest.mark.parametrize(
    ("lengths", "logit_rows", "sizes"),
    [
        ([512], [], [128] * 4),
        ([1, 1, 510], [0, 1, 511], [128] * 4),
        ([300], [299], [150, 150]),
        ([255], [254], [255]),
        ([1] * 300, list(range(300)), [300]),
        ([300, 212], list(range(150, 512)), [128, 384]),
    ],
)
def test_only_enough_tokens_without_logits_go_ahead(lengths, logit_rows, sizes):
    assert [len(plan.token_ids) for plan in cut(plan_of(lengths, logit_rows), 512)] == sizes


def test_every_token_is_computed_once_in_its_order_and_the_last_part_has_the_logits():
    rng, num_cut = random.Random(0), 0
    for _ in range(200):
        lengths = rng.choices([1, 1, 3, 40, 64, 100], k=rng.randint(1, 5))
        rows = sorted(rng.sample(range(sum(lengths)), min(rng.randint(0, 4), sum(lengths))))
        plan = plan_of(lengths, rows)
        *ahead, last = parts = cut(plan, 256)
        num_cut += bool(ahead)
        assert sorted(tokens_of(parts), key=lambda token: token[0]) == list(tokens_of([plan]))
        assert [last.token_ids[row] for row in last.logit_rows] == rows
        assert not any(part.logit_rows for part in ahead)
        assert [part.copies for part in parts] == [plan.copies] + [[]] * len(ahead)
    assert num_cut > 20
