"""The operations of torch-npu that the backend calls, on a CPU, from their documented meaning.

Each asserts the limits documented for Atlas A2 and A3, taking the stricter where documents differ.
`make check-npu-schemas` compares these signatures with a real wheel's.
"""

import importlib
import pkgutil
import sys

from tests.worker.backends.accelerators.torch_npu_stand_in.indexing import refuse_gaps
from tests.worker.backends.accelerators.torch_npu_stand_in.registry import OPERATIONS, calls

__all__ = ["OPERATIONS", "calls", "install"]
__version__ = "stand-in"

for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(module.name)
globals().update(OPERATIONS)


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", sys.modules[__name__])
    refuse_gaps(monkeypatch)
