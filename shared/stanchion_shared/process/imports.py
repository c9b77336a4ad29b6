"""Imports large libraries without the parts of their cost that buy us nothing."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def collector_paused() -> Iterator[None]:
    """What is imported stays for good, and searching it for garbage takes a sixth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def hidden(
    names: Iterable[str], placeholder: Callable[[str], ModuleType] | None = None
) -> Iterator[None]:
    """Importing one of these modules fails or gives a placeholder, unless it is loaded already.

    That holds for every thread, so no other may want one of them meanwhile.
    """
    absent = [name for name in names if name not in sys.modules]
    for name in absent:
        sys.modules[name] = placeholder(name) if placeholder else None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]
