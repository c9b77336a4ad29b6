"""Gives `torch.cpu` the parts of `torch.cuda` that the accelerator backends use.

Its graphs are as strict as CUDA's where it matters: a capture records operations with the very
tensors and numbers they were given, refuses to read a value, and a replay runs no other Python.
As on a GPU, a kernel or a transfer between ranks that is captured runs only in a replay. Ranks may
be threads.
"""

import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.distributed import ProcessGroupGloo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NUM_PROCESSORS = 2  # so that a few tiles are split along their context, and many are not
SHARED_BYTES = 99 * 1024  # for one program; the least of any GPU, that of sm_86 and sm_89
_READS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh")
_capturing = threading.local()
_interpreter = threading.RLock()  # it patches modules, and keeps the program's id in a global


def install(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction  # an NPU's machine has none

    members = {
        "get_device_name": lambda _: "a stand-in",
        "get_device_properties": lambda _: SimpleNamespace(
            multi_processor_count=NUM_PROCESSORS, shared_memory_per_block_optin=SHARED_BYTES
        ),
        "mem_get_info": lambda _: (2**30, 2**30),
        "empty_cache": lambda: None,
        "graph_pool_handle": object,
        "CUDAGraph": Graph,
        "graph": capture,
    }
    for name, member in members.items():
        monkeypatch.setattr(torch.cpu, name, member, raising=False)
    monkeypatch.setattr(InterpretedFunction, "run", _launch(InterpretedFunction.run))
    for name in ("send", "recv"):
        monkeypatch.setattr(ProcessGroupGloo, name, _transfer(getattr(ProcessGroupGloo, name)))


def spare_the_interpreter(monkeypatch):
    """Its time goes with the number of programs, and it has nothing to compile beforehand."""
    from stanchion_worker.backends.cuda import backend, tiles

    monkeypatch.setattr(tiles, "for_lone_rows", lambda *_: tiles.Tile(256, 256))
    monkeypatch.setattr(tiles, "_CACHED_BYTES", 0)
    monkeypatch.setattr(tiles, "for_product", lambda *_: tiles.Tile(256, 256, rows=128))
    monkeypatch.setattr(tiles, "LOOK_UP", tiles.Tile(256, 256))
    monkeypatch.setattr(backend.CudaBackend, "_rehearsed_sizes", lambda *_: [])


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in _READS:
            raise RuntimeError(f"{operation} is not permitted when stream is capturing")
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def record(self, effect):
        self.calls.append((effect, (), {}, None))

    def replay(self):
        for operation, args, kwargs, recorded in self.calls:
            result = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(graph, pool, capture_error_mode="global"):
    _capturing.graph = graph
    try:
        with graph:
            yield
    finally:
        _capturing.graph = None


def _launch(run):
    def launch(*args, **kwargs):
        if (graph := getattr(_capturing, "graph", None)) is not None:
            return graph.record(partial(launch, *args, **kwargs))
        with _interpreter:
            return run(*args, **kwargs)

    return launch


def _transfer(start):
    def transfer(*args):
        if (graph := getattr(_capturing, "graph", None)) is None:
            return start(*args)
        begun = []

        def wait():
            begun.pop().wait()

        graph.record(lambda: begun.append(start(*args)))
        return SimpleNamespace(wait=lambda: graph.record(wait))

    return transfer
