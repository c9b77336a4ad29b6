"""Clears what lies after a sequence's end in its last page.

Nothing promises that attention masks those slots before it multiplies them, and they may hold NaN:
from a recurrent state that had the block, or from a failed sequence whose prefix this one reuses.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stanchion_worker.backends.npu.pages import PAGE_SIZE, Paging
from stanchion_worker.backends.shared_pool import planes_of
from stanchion_worker.backends.transfers import upload
from stanchion_worker.plan import BlockCopy, Chunk

# CANN spreads the zero over a temporary as large as what it clears.
MAX_CLEARED_BYTES = 2**27


class StaleSlots:
    """Of one group of layers."""

    def __init__(self, paging: Paging, pools: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> None:
        """Each pool comes with the group's tensors in it, which are of one shape."""
        self._paging = paging
        self._places = [_as_rows(pool, tensors) for pool, tensors in pools]
        slot_bytes = sum(len(first) * rows[0].nbytes for rows, first in self._places)
        self._slots_at_once = max(MAX_CLEARED_BYTES // slot_bytes, 1)
        self._clean_from: dict[int, int] = {}  # by page: where the zeros at its end begin

    def clear(self, copies: Sequence[BlockCopy], chunks: Sequence[Chunk]) -> None:
        """After the copies, and before the chunks are written."""
        for copy in copies:
            for page in self._paging.pages_of_block(copy.destination):
                self._clean_from.pop(page, None)
        slots = [slot for chunk in chunks for slot in self._after(chunk)]
        for first in range(0, len(slots), self._slots_at_once):
            some = upload(np.array(slots[first : first + self._slots_at_once]), self._paging.device)
            for rows, first_rows in self._places:
                rows[(first_rows[:, None] + some).flatten()] = rows.new_zeros(())

    def note(self, chunks: Sequence[Chunk]) -> None:
        """For a step of the MTP layer, whose pages hold the model's tokens and so are not cleared.

        A guess that is the first to enter a page may thus be lost, which costs only the guess.
        """
        for chunk in chunks:
            end = chunk.start + chunk.num_tokens
            for number, page in enumerate(self._pages(chunk), chunk.start // PAGE_SIZE):
                if page in self._clean_from:
                    written = min(end - number * PAGE_SIZE, PAGE_SIZE)
                    self._clean_from[page] = max(self._clean_from[page], written)

    def _after(self, chunk: Chunk) -> range:
        *filled, last = self._pages(chunk)
        for page in filled:
            self._clean_from.pop(page, None)
        num_used = (chunk.start + chunk.num_tokens - 1) % PAGE_SIZE + 1
        # A page that is begun anew may have been another group's since it was last seen.
        is_begun = num_used <= chunk.num_tokens
        stale_end = PAGE_SIZE if is_begun else self._clean_from.get(last, PAGE_SIZE)
        self._clean_from[last] = num_used
        return range(last * PAGE_SIZE + num_used, last * PAGE_SIZE + stale_end)

    def _pages(self, chunk: Chunk) -> list[int]:
        return self._paging.pages(chunk, chunk.start, chunk.start + chunk.num_tokens)


def _as_rows(pool: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The whole pool as slots, and the row at which each tensor begins."""
    width = tensors[0][0, 0].numel()
    first_rows = torch.tensor([tensor.storage_offset() // width for tensor in tensors])
    return planes_of(pool).view(tensors[0].dtype).view(-1, width), first_rows.to(pool.device)
