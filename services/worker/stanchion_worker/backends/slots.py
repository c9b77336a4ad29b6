"""Where a step's tokens are: their positions, and their slots in a pool of blocks end to end."""

from stanchion_worker.plan import Chunk


def positions_of(chunks: list[Chunk]) -> list[int]:
    return [p for chunk in chunks for p in range(chunk.start, chunk.start + chunk.num_tokens)]


def slots_of(chunks: list[Chunk], block_size: int) -> list[int]:
    return [
        chunk.block_table[position // block_size] * block_size + position % block_size
        for chunk in chunks
        for position in range(chunk.start, chunk.start + chunk.num_tokens)
    ]


def blocks_of(chunk: Chunk, block_size: int) -> list[int]:
    """Those that hold the chunk and all that precedes it."""
    return chunk.block_table[: -(-(chunk.start + chunk.num_tokens) // block_size)]


def group_chunks(chunks: list[Chunk], group: int) -> list[Chunk]:
    """As a group's storage sees them: with its own table as the only one."""
    if not group:
        return chunks
    return [Chunk(chunk.start, chunk.num_tokens, chunk.table(group)) for chunk in chunks]
