"""Stages of the cuda and npu backends, on their stand-ins. Gloo carries what NCCL or HCCL would."""

import pytest

from stanchion_worker.backends.graphs import Graphs
from tests.worker.backends.stepping import load, logits_after_fork, logits_of, random_tokens
from tests.worker.models.proof import stand_in_for
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(6)
OPTIONS = {"dtype": "float16", "max_step_tokens": 2, "kv_cache_bytes": 2**24}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize(
    ("name", "num_ranks", "num_stages"),
    [("gemma3", 3, 3), ("gemma4-small", 2, 2), ("qwen3.5", 3, 3), ("deepseek_v3", 4, 2)],
)
def test_stages_that_differ_run_the_same_steps_and_graphs(
    folder_of, device, name, num_ranks, num_stages, monkeypatch
):
    capture, captured = Graphs.capture, []
    monkeypatch.setattr(Graphs, "capture", lambda *x: captured.append(ok := capture(*x)) or ok)
    folder = folder_of(name)
    expected = logits_of(load("portable", folder), TOKENS).log_softmax(1)
    with stand_in_for(device) as load_on_device:
        group = ThreadedGroup(
            *(device, folder, num_ranks),
            load=lambda _, *rest, **options: load_on_device(*rest, **options),
            num_stages=num_stages,
            has_whole_experts=True,
            **OPTIONS,
        )
        logits = logits_after_fork(group, TOKENS, 3)  # steps without logit rows, and then graphs
    errors = (logits.log_softmax(1) - expected[3:]).abs().amax(1)
    assert errors.isfinite().all()
    assert errors.median() < 0.05  # a rounding can tip a router
    # These tiny models have what Ascend leaves to torch, but for Gemma.
    has_graphs = device == "cuda" or name in ("gemma3", "gemma4-small")
    assert captured == [True] * (2 * num_ranks * has_graphs)  # in the profile, and then for good
