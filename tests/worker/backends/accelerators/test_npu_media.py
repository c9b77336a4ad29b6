"""Rope's axes, two-way runs and cross-attention on Ascend, eagerly and in graphs."""

import pytest
import torch

from stanchion_worker.backends.builtin import choose_npu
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


@pytest.mark.parametrize(
    ("layers", "scenario", "wanted"),
    [(SEEING, look_at_images, [3]), (HEARING, listen, [3, 1])],
    ids=["images", "speech"],
)
def test_attention_stays_fused_and_decodes_in_graphs(
    npu, replayed, monkeypatch, caplog, layers, scenario, wanted
):
    monkeypatch.setattr("stanchion_worker.backends.graphs._SIZES", (1, 8))
    pair = Pair(load_pair(npu, layers, enforce_eager=False, **SIZES), 0.03)
    assert not caplog.messages
    replayed.clear()
    scenario(pair)
    assert replayed == wanted


@pytest.mark.slow
def test_whisper_decodes_in_graphs(npu, replayed, tmp_path):
    decode_speech(choose_npu, npu, tmp_path, torch.float16)
    assert replayed[-6:] == [1] * 6
