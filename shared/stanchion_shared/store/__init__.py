"""Hints that outlive a request, in Redis or in memory. Losing them costs only recomputation."""

from stanchion_shared.store.base import Store, StoreError
from stanchion_shared.store.memory import MemoryStore

__all__ = ["MemoryStore", "Store", "StoreError"]
