"""Takes codes of 4 or 8 bits out of wider words. The first is in the lowest bits."""

import torch
from torch import Tensor

WORD_BITS = 32


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def along_rows(words: Tensor, bits: int, width: int) -> Tensor:
    """[rows, width] in uint8, where a word holds neighbours in a row."""
    codes = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        wide = codes.short()
        codes = ((wide | wide << 4) & 0x0F0F).view(torch.uint8)
    return codes[:, :width]


def across_rows(words: Tensor, bits: int, rows: Tensor, fields: Tensor | None = None) -> Tensor:
    """[rows, columns] in uint8, where an int32 holds neighbours in a column.

    `fields` gives the field of each neighbour, if they are not in order.
    """
    per_word = WORD_BITS // bits
    own = rows % per_word if fields is None else fields[rows % per_word]
    wanted, places = torch.unique(rows // per_word, return_inverse=True)
    # Each byte of a word gets a row, so that the rest is done on bytes that lie side by side.
    octets = words[wanted].reshape(-1).contiguous().view(torch.uint8)
    by_row = octets.view(len(wanted), -1, 4).mT.contiguous().flatten(0, 1)
    codes = by_row.index_select(0, 4 * places + own * bits // 8)
    if bits == 4:
        codes *= (16 - 15 * (own % 2)).byte()[:, None]  # which moves the wanted half to the top
        codes >>= 4
    return codes
