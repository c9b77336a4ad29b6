"""Counts what a step asks of a device, where the CPU stands in for one.

Every tensor is taken to be on the device. Bytes reach it when a tensor is made of the host's
values, and leave it when the host takes a tensor's.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stanchion_worker.shard import Shard

# The first of two ranks with whole experts, whose exchanges cost nothing.
_EXCHANGES = SimpleNamespace(sum=lambda x: x, gather=lambda x: x.expand(2, *x.shape), minimum=int)
HALF_OF_THE_EXPERTS = Shard(0, 2, _EXCHANGES, has_whole_experts=True)

# The host waits for these: it reads a value, or the result's shape depends on values.
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "bincount", "masked_select", "_unique2"}
_COPIES = {
    *("copy_", "_to_copy", "clone", "cat", "stack", "constant_pad_nd", "repeat", "flip"),
    *("index", "index_select", "gather", "embedding", "index_put", "index_copy", "scatter"),
}
_SCATTERS = {"index_put_", "index_copy_", "scatter_"}  # which write only their source's bytes
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class StepCost:
    def __init__(self):
        self.calls = Counter()  # of torch's operations and of kernels, by name
        self.synchronisations = 0
        self.uploaded_bytes = 0
        self.downloaded_bytes = 0
        self.copied_bytes = 0  # from one place on the device to another, by torch
        self.largest_bytes = 0  # of any new tensor
        self._is_counting = False
        self._on_host = {}  # by storage; held, so that no address comes again

    def kernel(self, name, function=lambda *_, **__: None):
        """Makes `function` count as one call, whatever it does. By default it does nothing."""

        def call(*args, **kwargs):
            was_counting, self._is_counting = self._is_counting, False
            if was_counting:
                self.calls[name] += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._is_counting = was_counting

        return call

    @contextmanager
    def counting(self):
        with pytest.MonkeyPatch.context() as monkeypatch, _Reads(self), _Operations(self):
            for owner in (torch.cpu, torch.cpu.Event):
                monkeypatch.setattr(owner, "synchronize", self._wait)
            self._is_counting = True
            try:
                yield self
            finally:
                self._is_counting = False

    def _wait(self, *_):
        self.synchronisations += self._is_counting

    def _read(self, tensor, waits):
        if self._is_counting and _address(tensor) not in self._on_host:
            self._on_host[_address(tensor)] = tensor
            self.downloaded_bytes += tensor.nbytes
            self.synchronisations += waits

    def _count(self, operation, args, result):
        name = operation.overloadpacket.__name__
        given, made = _tensors(args), _tensors(result)
        if name == "lift_fresh":
            self.uploaded_bytes += result.nbytes
            return
        new = [x.nbytes for x in made if _address(x) not in map(_address, given)]
        self.largest_bytes = max([self.largest_bytes, *new])
        if operation.is_view or name in _ALLOCATIONS or name == "_unsafe_view":
            return
        self.calls[name] += 1
        has_mask = name == "index" and any(x.dtype == torch.bool for x in given[1:])
        self.synchronisations += name in _WAITS or has_mask
        if name in _COPIES:
            self.copied_bytes += result.nbytes
        elif name in _SCATTERS:
            self.copied_bytes += given[-1].nbytes


def assert_same_cost(small, large):
    assert small.calls == large.calls
    for name in ("synchronisations", "uploaded_bytes", "downloaded_bytes", "copied_bytes"):
        assert getattr(small, name) == getattr(large, name)
    assert small.largest_bytes == large.largest_bytes


class _Operations(TorchDispatchMode):
    def __init__(self, cost):
        super().__init__()
        self._cost = cost

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self._cost._is_counting:
            return operation(*args, **kwargs)
        with self:  # or the copies within `reshape`, `einsum` and their like would not show
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operation(*args, **kwargs)
        self._cost._count(operation, (args, kwargs), result)
        return result


class _Reads(TorchFunctionMode):
    """On a CPU these reach no operation."""

    def __init__(self, cost):
        super().__init__()
        self._cost = cost

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy):
            # A tensor that `numpy` takes was copied earlier, and is waited for by an event.
            self._cost._read(args[0], waits=function is not torch.Tensor.numpy)
        return function(*args, **kwargs or {})


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
