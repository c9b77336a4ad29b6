"""The cuda tests run in Triton's interpreter, or under `make test-gpu` on the GPU itself."""

import os
import sys

import pytest
import torch

from tests.worker.backends.accelerators import runtime_stand_in, torch_npu_stand_in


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
        return request.getfixturevalue("stand_in_device")
    assert torch.cuda.is_available(), "torch finds no GPU"
    return torch.device("cuda")


@pytest.fixture(scope="module")
def npu(stand_in_device):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "torch_npu", torch_npu_stand_in)
        yield stand_in_device
