"""The C allocator's heap."""

import ctypes


def release_free_memory() -> None:
    """glibc keeps the pages of what was freed, if anything above them is still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
