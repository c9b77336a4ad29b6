"""What a decoding step and its draws ask of the device, in DeepSeek-V3's layout. No kernel runs."""

from functools import cache

import pytest
from triton.runtime.interpreter import InterpretedFunction

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.plan import Chunk, Draw, StepPlan
from tests.architectures import write_model
from tests.quantised import write_msmodelslim
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.step_cost import (
    HALF_OF_THE_EXPERTS,
    StepCost,
    assert_same_cost,
)
from tests.worker.models import proof
from tests.worker.models.families.tiny_experts import write_variant
from tests.worker.weights import random_scheme

pytestmark = pytest.mark.skipif(not scenarios.IS_INTERPRETED, reason="it runs on the stand-in")
NUM_SEQUENCES = 8
SAMPLING = Sampling(temperature=0.6, top_p=0.95)
VARIANTS = {
    "floats": {},
    "FP8": {},
    "W8A8": {},
    "held experts": {"shard": HALF_OF_THE_EXPERTS},
    "indexer": {},
    "8-bit cache": {"kv_cache_dtype": "fp8"},
}
every_variant = pytest.mark.parametrize(
    "variant",
    [
        x if x in ("held experts", "indexer") else pytest.param(x, marks=pytest.mark.slow)
        for x in VARIANTS
    ],
)


def write(folder, monkeypatch, variant, num_experts):
    sizes = {"num_hidden_layers": 2, "n_routed_experts": num_experts}
    if variant == "indexer":
        return write_variant(folder, "deepseek-v3.2", **sizes)
    floats = write_model(folder / "floats", "deepseek_v3", **sizes)
    if variant == "FP8":
        monkeypatch.setattr(random_scheme, "FORMATS", ["FP8-128"])
        return random_scheme.with_random_codes(floats, monkeypatch)
    return write_msmodelslim(floats, folder / "int8") if variant == "W8A8" else floats


@pytest.fixture(scope="module")
def cost_of(tmp_path_factory):
    @cache
    def measure(variant, num_sequences=NUM_SEQUENCES, num_experts=8, pool_bytes=2**20, start=9):
        cost, rows = StepCost(), list(range(num_sequences))
        options = VARIANTS[variant] | {"enforce_eager": True, "max_step_tokens": 256}
        with proof.stand_in_for("cuda") as load, pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(
                InterpretedFunction, "run", lambda self, *_, **__: cost.kernel(self.__name__)()
            )
            folder = write(tmp_path_factory.mktemp("cost"), monkeypatch, variant, num_experts)
            runner = load(folder, dtype="float16", kv_cache_bytes=pool_bytes, **options)
            chunks = [Chunk(start, 1, [row] * (start // 16 + 1)) for row in rows]
            with cost.counting():
                runner.forward(StepPlan(rows, chunks, [], rows))
                runner.sample([Draw(row, SAMPLING) for row in rows])
        return cost

    return measure


@every_variant
def test_the_host_waits_once_and_the_kernels_serve(cost_of, variant):
    cost = cost_of(variant)
    assert cost.synchronisations == 1
    assert (cost.calls["attend"], cost.calls["route"], cost.calls["pick"]) == (2, 1, 1)
    assert cost.calls["pick_best"] == (2 if variant == "indexer" else 0)


@every_variant
@pytest.mark.parametrize("larger", [{"num_experts": 32}, {"pool_bytes": 2**26}], ids=str)
def test_nothing_grows_with_the_experts_or_the_pool(cost_of, variant, larger):
    assert_same_cost(cost_of(variant), cost_of(variant, **larger))


@every_variant
def test_a_further_sequence_costs_no_call_and_only_its_own_bytes(cost_of, variant):
    small, large = cost_of(variant), cost_of(variant, num_sequences=5 * NUM_SEQUENCES)
    assert (small.calls, small.synchronisations) == (large.calls, large.synchronisations)
    assert large.uploaded_bytes <= 5 * NUM_SEQUENCES * 128  # its place, and how to draw
    assert large.downloaded_bytes == 5 * NUM_SEQUENCES * 32
    assert large.copied_bytes <= 5 * small.copied_bytes
    assert large.largest_bytes <= 5 * small.largest_bytes


def test_a_full_batch_makes_the_calls_of_a_small_one(cost_of):
    small, full = cost_of("indexer"), cost_of("indexer", num_sequences=256, pool_bytes=2**26)
    assert (full.calls["pick"], full.synchronisations) == (1, 1)
    for name in ("transform", "score_context", "pick_best", "attend", "route", "multiply_tiles"):
        assert small.calls[name] == full.calls[name]


def test_an_indexer_takes_no_more_memory_than_in_the_short_contexts_that_were_profiled(cost_of):
    short, long = cost_of("indexer"), cost_of("indexer", start=2000)
    assert (short.calls, short.copied_bytes) == (long.calls, long.copied_bytes)
    assert short.largest_bytes == long.largest_bytes
