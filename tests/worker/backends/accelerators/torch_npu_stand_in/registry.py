"""Lists the stand-in's operations, and counts their calls."""

from collections import Counter
from functools import update_wrapper

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)

OPERATIONS = {}
calls = Counter()


class Operation:
    """To a dispatch mode it is one of torch's own, whatever it computes or reads inside."""

    is_view = False

    def __init__(self, compute):
        update_wrapper(self, compute)
        self.overloadpacket = self

    def __call__(self, *args, **kwargs):
        if _get_current_dispatch_mode() is not None:
            with _pop_mode_temporarily() as mode:
                return mode.__torch_dispatch__(self, (), args, kwargs)
        calls[self.__name__] += 1
        with torch._C.DisableTorchFunction():
            return self.__wrapped__(*args, **kwargs)

    def decompose(self, *args, **kwargs):
        return NotImplemented


def operation(compute):
    OPERATIONS[compute.__name__] = Operation(compute)
    return OPERATIONS[compute.__name__]
