"""The tests run on stand-ins, or under `make test-gpu` and `make test-npu` on the device itself."""

import os
from functools import partial

import pytest
import torch

from stanchion_worker.backends.cuda import graphs
from tests.worker.backends.accelerators import runtime_stand_in, scenarios, torch_npu_stand_in


def pytest_itemcollected(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if "gpu" in item.fixturenames or (
        "request" in item.fixturenames and given.get("kind", given.get("device")) in ("gpu", "cuda")
    ):
        item.add_marker("gpu")


@pytest.fixture(scope="module")
def stand_in_device():
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        runtime_stand_in.install(monkeypatch)
        yield torch.device("cpu")
    torch.set_num_threads(num_threads)


@pytest.fixture(scope="module")
def gpu(request):
    if os.environ["TRITON_INTERPRET"] == "1":
        with pytest.MonkeyPatch.context() as monkeypatch:
            if not getattr(request.module, "KEEPS_TILES", False):
                runtime_stand_in.spare_the_interpreter(monkeypatch)
            yield request.getfixturevalue("stand_in_device")
    else:
        assert torch.cuda.is_available(), "torch finds no GPU"
        yield torch.device("cuda")


@pytest.fixture
def replays(monkeypatch):
    """For each replay of a graph, whether it ran ahead."""
    replay, seen = graphs.DecodeGraphs.replay, []

    def watched(self, plan, token_ids=None):
        seen.append(token_ids is not None)
        return replay(self, plan, token_ids)

    monkeypatch.setattr(graphs.DecodeGraphs, "replay", watched)
    return seen


@pytest.fixture(scope="module")
def npu(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if scenarios.IS_ON_NPU:
            count_real_calls(monkeypatch)
            yield torch.device("npu")
        else:
            torch_npu_stand_in.install(monkeypatch)
            yield request.getfixturevalue("stand_in_device")


@pytest.fixture
def replayed(npu, monkeypatch):
    """The rows of each step that a graph has served."""
    from stanchion_worker.backends.npu.graphs import NpuGraphs

    replay, seen = NpuGraphs.replay, []

    def watched(self, plan):
        seen.append(len(plan.token_ids))
        return replay(self, plan)

    monkeypatch.setattr(NpuGraphs, "replay", watched)
    return seen


def count_real_calls(monkeypatch):
    """Where the stand-in counts its own."""
    import torch_npu

    def counted(name, operation, *args, **kwargs):
        torch_npu_stand_in.calls[name] += 1
        return operation(*args, **kwargs)

    for name in torch_npu_stand_in.OPERATIONS:
        monkeypatch.setattr(torch_npu, name, partial(counted, name, getattr(torch_npu, name)))
