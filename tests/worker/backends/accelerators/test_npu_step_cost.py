"""What a decoding step and its draws ask of an Ascend card, in DeepSeek-V3's layout."""

from functools import cache

import pytest

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import accelerator
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.plan import Chunk, Draw, StepPlan
from tests.quantised import write_msmodelslim
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.npu_parts import write_deepseek
from tests.worker.backends.accelerators.step_cost import (
    HALF_OF_THE_EXPERTS,
    StepCost,
    assert_same_cost,
)

pytestmark = scenarios.on_the_npu_stand_in
NUM_SEQUENCES = 8
SAMPLING = Sampling(temperature=0.6, top_p=0.95)
VARIANTS = {
    "floats": {},
    "W8A8": {"shard": HALF_OF_THE_EXPERTS},
    "portable attention": {"block_size": 16},
}
fused_variants = pytest.mark.parametrize("variant", ["floats", "W8A8"])


@pytest.fixture(scope="module")
def cost_of(npu, tmp_path_factory):
    @cache
    def load(variant, num_experts, pool_bytes):
        folder = write_deepseek(tmp_path_factory.mktemp("cost"), n_routed_experts=num_experts)
        if variant == "W8A8":
            folder = write_msmodelslim(folder, tmp_path_factory.mktemp("cost") / "int8")
        options = {"enforce_eager": True, "max_step_tokens": 256, "kv_cache_bytes": pool_bytes}
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(accelerator, "find_faults", lambda *_: {})
            return scenarios.load_on(choose_npu, npu, folder, **options | VARIANTS[variant])

    def measure(variant, num_sequences=NUM_SEQUENCES, num_experts=16, pool_bytes=2**24):
        runner, rows = load(variant, num_experts, pool_bytes), list(range(num_sequences))
        for start in (0, 1):
            with StepCost().counting() as cost:
                runner.forward(StepPlan(rows, [Chunk(start, 1, [row]) for row in rows], [], rows))
                runner.sample([Draw(row, SAMPLING) for row in rows])
        return cost

    return measure


@fused_variants
def test_the_host_waits_once_and_the_fused_operations_serve(cost_of, variant):
    cost = cost_of(variant)
    assert cost.synchronisations == 1
    assert cost.calls["npu_fused_infer_attention_score_v2"] == cost.calls["npu_grouped_matmul"] == 2


@fused_variants
def test_nothing_grows_with_the_experts(cost_of, variant):
    assert_same_cost(cost_of(variant), cost_of(variant, num_experts=64))


@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_grows_with_the_pool(cost_of, variant):
    assert_same_cost(cost_of(variant), cost_of(variant, pool_bytes=2**27))


@fused_variants
def test_a_further_sequence_costs_no_call_and_only_its_own_bytes(cost_of, variant):
    small, large = cost_of(variant), cost_of(variant, 32 * NUM_SEQUENCES, pool_bytes=2**27)
    assert (small.calls, small.synchronisations) == (large.calls, large.synchronisations)
    for name in ("uploaded_bytes", "downloaded_bytes", "copied_bytes", "largest_bytes"):
        assert getattr(large, name) <= 32 * getattr(small, name)
