"""Adapters on the cuda backend: in graphs, and when running ahead."""

import pytest

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import choose_cuda
from stanchion_worker.backends.cuda import run_ahead
from stanchion_worker.plan import Draw
from tests.worker.backends.accelerators.adapter_steps import AdaptedPair, mix_adapters
from tests.worker.backends.accelerators.scenarios import CUDA_TYPES, IS_INTERPRETED


@pytest.fixture(scope="module", params=CUDA_TYPES)
def pair(gpu, tmp_path_factory, request):
    with pytest.MonkeyPatch.context() as patch:
        if IS_INTERPRETED:
            patch.setattr("stanchion_worker.backends.accelerator.find_faults", lambda *_: {})
            patch.setattr("stanchion_worker.backends.graphs._SIZES", (4,))
        return AdaptedPair(choose_cuda, gpu, tmp_path_factory.mktemp("adapted"), request.param)


def test_each_row_of_a_graph_gets_what_its_slot_now_holds(pair, replays):
    mix_adapters(pair)
    assert replays == [False] * 3


@pytest.mark.parametrize("surprise", [None, "another slot", "another adapter"])
def test_a_guess_is_used_only_with_the_same_adapter(pair, replays, monkeypatch, surprise):
    monkeypatch.setattr(run_ahead, "_MIN_STREAK", 0)
    pair.place(1, 0)
    pair.place(2, 1)
    pair.step(0, [1])
    (drawn,) = pair.runner.sample([Draw(0, Sampling())])
    if surprise == "another adapter":
        pair.place(1, 1)
    pair.step(1, [1 + (surprise == "another slot")], drawn.token_id)
    assert replays == [False, True] + [False] * bool(surprise)
