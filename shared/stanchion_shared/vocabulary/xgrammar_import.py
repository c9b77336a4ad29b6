"""Imports xgrammar without torch and transformers, which take ten times its time and memory.

It wants them only for helpers that take tensors and transformers' tokenizers. We call none.
"""

import importlib
import os
import sys
from types import ModuleType

from stanchion_shared.process.imports import collector_paused, hidden


class _Unused:
    """Serves as a base class, an annotation or a constant."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unused


def import_xgrammar() -> None:
    """Call it before any module that imports xgrammar in the usual way."""
    if "xgrammar" in sys.modules:
        return
    # With an older torch, the bindings would run a C++ compiler to pass its tensors faster.
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    with collector_paused(), hidden(["sentencepiece", "tiktoken"]):
        with hidden(["numpy", "torch"]):
            importlib.import_module("tvm_ffi")  # its bindings, to which both are optional
        with hidden(["numpy.typing", "torch", "transformers"], _Placeholder):
            importlib.import_module("xgrammar")
