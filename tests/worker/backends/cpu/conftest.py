import pytest
import torch

from stanchion_shared.process import machine
from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.startup import INSTRUCTION_SET_VARIABLE
from tests.checkpoints import write_llama


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def small_pools(monkeypatch):
    """Small enough for AddressSanitizer to guard."""
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 96 * 2**20)


@pytest.fixture(params=_kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    """Each that this CPU can run; runners loaded during the test use it too."""
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, request.param)
    return request.param
