import pytest

from tests.harness import reference_data
from tests.scheduler import fleet_simulation as simulation


@pytest.mark.parametrize("num_shared_blocks", [0, 8])
async def test_eight_routed_caches_hit_nearly_as_often_as_one_pooled_cache(num_shared_blocks):
    path = reference_data.require("mooncake/synthetic_trace.jsonl")
    requests = simulation.read_trace(path, num_shared_blocks)
    routed = await simulation.routed(requests, 8)
    assert routed.hit_rate >= 0.9 * simulation.pooled(requests, 8).hit_rate
    assert routed.imbalance <= 1.3
