"""Hints that outlive a request, in Redis or in memory. Losing them costs only recomputation."""

from stanchion_shared.hints.base import Hints, HintsError
from stanchion_shared.hints.memory import MemoryHints

__all__ = ["Hints", "HintsError", "MemoryHints"]
