import random

import pytest

from stanchion_worker.backends.pool_layout import lay_out


def test_a_lone_group_has_the_block_size_that_was_asked_for():
    (layout,) = lay_out([23_040], [[]], 32)
    assert (layout.block_sizes, layout.is_shared) == ((32,), False)


def test_a_block_is_about_one_layers_state_and_not_all_layers():
    (layout,) = lay_out([6 * 2048], [[73_728, 2**20] * 18], 16)  # Qwen3.5-2B
    assert (layout.block_sizes, layout.blocks_per_state) == ((80,), 20)


@pytest.mark.parametrize("seed", range(20))
def test_every_kind_of_content_fills_most_of_a_block(seed):
    rng = random.Random(seed)
    token_bytes = [1024 * rng.randint(1, 60) for _ in range(2)]
    (layout,) = lay_out(token_bytes, [[]], 16)
    used = [size * each for size, each in zip(layout.block_sizes, token_bytes, strict=True)]
    assert all(size % 16 == 0 for size in layout.block_sizes)
    assert min(used) >= 0.85 * max(used)
