"""The positions in a sequence from which a later request is likely to go on.

A recurrent state is saved there, and the blocks of a window that ends there are not expendable.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReturnPoints:
    chosen: set[int]  # more may be added while the sequence runs
    interval: int  # its multiples count too, which bounds what an unforeseen parting costs

    def between(self, start: int, end: int) -> set[int]:
        """Those after `start`, up to and including `end`."""
        first = start - start % self.interval + self.interval
        regular = range(first, end + 1, self.interval)
        return {point for point in self.chosen if start < point <= end}.union(regular)
