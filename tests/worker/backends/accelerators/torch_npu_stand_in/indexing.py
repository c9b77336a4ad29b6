"""Refuses what torch-npu does only after copying a whole tensor: indexing a view with gaps."""

from functools import partial

from torch.utils._python_dispatch import TorchDispatchMode

_INDEXING = {
    *("index", "index_select", "gather", "embedding", "take"),
    *("index_put_", "_index_put_impl_", "index_copy_", "index_fill_", "index_add_", "scatter_"),
}


def refuse_gaps(monkeypatch):
    """In every step of the npu backend, whichever of its operations are portable."""
    from stanchion_worker.backends.npu.backend import NpuBackend

    prepare = NpuBackend.prepare

    def strictly(work, *arguments):
        with _ContiguousIndexing():
            return work(*arguments)

    monkeypatch.setattr(
        NpuBackend, "prepare", lambda *given: partial(strictly, strictly(prepare, *given))
    )


class _ContiguousIndexing(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in _INDEXING:
            indexed = args[0]
            assert indexed.is_contiguous(), (
                f"{operation} would first copy all of a view of {list(indexed.shape)}"
            )
        return operation(*args, **kwargs or {})
