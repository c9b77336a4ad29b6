"""The operations of torch-npu that the backend calls, on a CPU, from their documented meaning.

Each asserts the limits documented for Atlas A2 and A3, taking the stricter where documents differ.
`make check-npu-schemas` compares these signatures with a real wheel's.
"""

import importlib
import pkgutil

from tests.worker.backends.accelerators.torch_npu_stand_in.registry import OPERATIONS, calls

__all__ = ["OPERATIONS", "calls"]
__version__ = "stand-in"

for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(module.name)
globals().update(OPERATIONS)
