"""Rope's axes, two-way runs and cross-attention in Triton, in graphs, and when running ahead."""

import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import graphs
from stanchion_worker.backends.builtin import choose_cuda
from stanchion_worker.backends.cuda import run_ahead
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.plan import Draw
from tests.worker.backends.accelerators.media_steps import (
    HEARING,
    SEEING,
    SIZES,
    Pair,
    decode_speech,
    listen,
    look_at_images,
)
from tests.worker.backends.accelerators.npu_attention_models import load_pair
from tests.worker.backends.accelerators.scenarios import CUDA_TYPES, IS_INTERPRETED

TOLERANCES = {torch.float16: 0.01, torch.bfloat16: 0.05}


def load(gpu, layers, dtype=torch.float16, cache_type="auto", *, is_checked=False):
    options = SIZES | {"enforce_eager": False, "kv_cache_dtype": cache_type}
    with pytest.MonkeyPatch.context() as patch:
        if IS_INTERPRETED:
            patch.setattr(graphs, "_SIZES", (1, 8))
            if not is_checked:
                patch.setattr("stanchion_worker.backends.accelerator.find_faults", lambda *_: {})
                patch.setattr(CudaBackend, "workspace_bytes", lambda *_: 0)
        runners = load_pair(gpu, layers, dtype, choose=choose_cuda, **options)
    return Pair(runners, TOLERANCES[dtype] + 0.04 * (cache_type == "fp8"))


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(
    ("cache_type", "is_checked"),
    [("auto", False), pytest.param("fp8", True, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    ("layers", "scenario"), [(SEEING, look_at_images), (HEARING, listen)], ids=["images", "speech"]
)
def test_the_kernels_take_them_and_a_step_with_an_images_rows_is_eager(
    gpu, replays, caplog, layers, scenario, cache_type, is_checked, dtype
):
    pair = load(gpu, layers, dtype, cache_type, is_checked=is_checked)
    assert not caplog.messages
    replays.clear()
    scenario(pair)
    assert len(replays) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", CUDA_TYPES)
def test_whisper_decodes_in_graphs(gpu, replays, tmp_path, dtype):
    decode_speech(choose_cuda, gpu, tmp_path, dtype)
    assert replays[-6:] == [False] * 6


@pytest.fixture(scope="module")
def hearing(gpu):
    return load(gpu, HEARING)


@pytest.mark.slow
@pytest.mark.parametrize("surprise", [None, "places", "store", "images"])
def test_a_guess_is_used_only_if_it_read_what_the_step_would(
    hearing, replays, monkeypatch, surprise
):
    monkeypatch.setattr(run_ahead, "_MIN_STREAK", 0)
    hearing.store(0, seed=1)
    hearing.step((0, 0, 9), shift=7)
    hearing.step((0, 9, 10), shift=7)
    (drawn,) = hearing.runners[0].sample([Draw(0, Sampling())])
    if surprise == "store":
        hearing.store(0, seed=2)
    shift = 7 + (surprise == "places")
    hearing.step(
        (0, 10, 11), token_ids=[drawn.token_id], shift=shift, has_images=surprise == "images"
    )
    assert replays == [False, True] + [False] * (surprise in ("places", "store"))
