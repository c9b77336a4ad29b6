"""Where a step's tokens are: their positions, and their slots in a pool of blocks end to end."""

from msgspec.structs import replace

from stanchion_worker.plan import Chunk


def positions_of(chunks: list[Chunk]) -> list[int]:
    return [p for chunk in chunks for p in range(chunk.start, chunk.start + chunk.num_tokens)]


def adapters_of(chunks: list[Chunk]) -> list[int]:
    """Every token's adapter slot."""
    return [chunk.adapter for chunk in chunks for _ in range(chunk.num_tokens)]


def places_of(chunks: list[Chunk]) -> list[list[int]]:
    """For each of rope's axes, every token's place."""
    axes: list[list[int]] = [[], [], []]
    for chunk in chunks:
        own = chunk.rope_places or [range(chunk.start, chunk.start + chunk.num_tokens)] * len(axes)
        for axis, places in zip(axes, own, strict=True):
            axis += places
    return axes


def open_runs(chunk: Chunk) -> list[tuple[int, int]]:
    """The parts of its two-way runs that lie in the chunk, if a token there sees a later one."""
    parts = ((max(start, chunk.start), end) for start, end in chunk.two_way_runs)
    return [(start, end) for start, end in parts if end - start > 1]


def visible_ends(chunk: Chunk) -> list[int]:
    """For each token, one past the last position that it sees in a layer that sees ahead."""
    ends = list(range(chunk.start + 1, chunk.start + chunk.num_tokens + 1))
    for start, end in open_runs(chunk):
        ends[start - chunk.start : end - chunk.start] = [end] * (end - start)
    return ends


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
    return [replace(chunk, block_table=chunk.table(group), further_tables=()) for chunk in chunks]
