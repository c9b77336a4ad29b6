"""Hints that outlive a request, in Redis or in memory. All can be computed or sent again."""

from stanchion_shared.hints.base import Hints, HintsError, Partition
from stanchion_shared.hints.memory import MemoryHints

__all__ = ["Hints", "HintsError", "MemoryHints", "Partition"]
