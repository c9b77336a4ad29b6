"""Lists the stand-in's operations, and counts their calls."""

from collections import Counter
from functools import wraps

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)

OPERATIONS = {}
calls = Counter()


def operation(compute):
    """One call of the device. `compute` may read values, which the host around it may not."""

    @wraps(compute)
    def call(*args, **kwargs):
        calls[compute.__name__] += 1
        return compute(*args, **kwargs)

    OPERATIONS[compute.__name__] = call
    return call
