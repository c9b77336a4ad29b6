"""The positions in a sequence from which a later request is likely to go on.

A recurrent state is saved there, and the blocks of a window that ends there are not expendable.
"""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class ReturnPoints:
    """While a sequence runs, these are its claimant in the pool."""

    # What they keep is claimed: the request that returns cannot come before the answer has ended.
    chosen: set[int] = field(default_factory=set)
    minor: set[int] = field(default_factory=set)  # each saves a few tokens over a chosen one
    keeps_end: bool = True  # whether the end of its last token is more than minor
    interval: int | None = None  # its multiples count too, to bound an unforeseen parting's cost

    def between(self, start: int, end: int) -> set[int]:
        """Those of all kinds after `start`, up to and including `end`."""
        found = {point for point in (*self.chosen, *self.minor) if start < point <= end}
        if self.interval:
            found.update(
                range(start - start % self.interval + self.interval, end + 1, self.interval)
            )
        return found
