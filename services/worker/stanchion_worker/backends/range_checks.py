"""Checks on the host of every index that a backend is about to follow."""

from collections.abc import Collection
from itertools import chain, pairwise

from stanchion_worker.plan import Chunk, Draw, StepPlan
from stanchion_worker.runner import RunnerTraits


def check_plan(plan: StepPlan, traits: RunnerTraits, max_step_tokens: int) -> None:
    num_tokens = len(plan.token_ids)
    if num_tokens > max_step_tokens:
        raise ValueError(f"a step holds at most {max_step_tokens} tokens, got {num_tokens}")
    if (in_chunks := sum(chunk.num_tokens for chunk in plan.chunks)) != num_tokens:
        raise ValueError(f"the chunks hold {in_chunks} tokens but the plan has {num_tokens}")
    _check_range("token id", plan.token_ids, traits.vocab_size)
    _check_range("logit row", plan.logit_rows, num_tokens)
    if any(first >= second for first, second in pairwise(plan.logit_rows)):
        raise ValueError(f"logit rows must ascend, got {plan.logit_rows}")
    block_sizes = [group.block_size for group in traits.groups] or [traits.block_size]
    cross_lengths = [group.cross_length for group in traits.groups] or [None]
    for image in plan.images:
        _check_range("image row", image.rows, num_tokens)
    for chunk in plan.chunks:
        end = chunk.start + chunk.num_tokens
        if not 0 <= chunk.start < end <= traits.context_length:
            raise ValueError(
                f"positions must be in [0, {traits.context_length}), got [{chunk.start}, {end})"
            )
        _check_tables(chunk, block_sizes, cross_lengths, traits.num_blocks)
        _check_range("adapter slot", (chunk.adapter,), traits.max_loras + 1)
        for axis in chunk.rope_places or ():
            if len(axis) != chunk.num_tokens:
                raise ValueError(f"{chunk.num_tokens} tokens need a place each, got {len(axis)}")
            _check_range("place", axis, traits.context_length)
        for run in chunk.two_way_runs:
            _check_range("end of a two-way run", run, end + 1)
    if plan.hidden_rows is None:
        _check_states(plan.chunks, traits)
    elif not traits.has_mtp:
        raise ValueError("a plan with hidden rows needs the MTP layer, which is not loaded")
    elif len(plan.hidden_rows) != num_tokens:
        raise ValueError(f"{num_tokens} tokens need a hidden row each, got {len(plan.hidden_rows)}")
    for copy in plan.copies:
        _check_range("block", (copy.source, copy.destination), traits.num_blocks)
        _check_range("length of a copy", (copy.num_tokens,), max(block_sizes) + 1)


def check_draw(draw: Draw, num_rows: int, vocab_size: int) -> None:
    _check_range("row", (draw.row,), num_rows)
    _check_range("biased token id", draw.sampling.logit_bias, vocab_size)
    _check_range("prompt token id", draw.prompt_ids, vocab_size)
    _check_range("output token id", draw.output_counts, vocab_size)
    if draw.given_token_id is not None:
        _check_range("given token id", (draw.given_token_id,), vocab_size)
    num_words = -(-vocab_size // 32)
    if draw.mask is not None and draw.mask.shape != (num_words,):
        raise ValueError(f"a mask must have shape ({num_words},), got {draw.mask.shape}")


def _check_tables(
    chunk: Chunk, block_sizes: list[int], cross_lengths: list[int | None], num_blocks: int
) -> None:
    tables, end = (chunk.block_table, *chunk.further_tables), chunk.start + chunk.num_tokens
    if len(tables) != len(block_sizes):
        raise ValueError(f"a chunk needs {len(block_sizes)} block tables, got {len(tables)}")
    for table, size, cross_length in zip(tables, block_sizes, cross_lengths, strict=True):
        if len(table) * size < (length := cross_length or end):
            raise ValueError(f"{len(table)} blocks of {size} cannot hold {length} tokens")
        _check_range("block", table, num_blocks)


def _check_states(chunks: list[Chunk], traits: RunnerTraits) -> None:
    read, written = [], []
    for chunk in chunks:
        if chunk.state is not None:
            read.append(chunk.state)
        elif chunk.start and traits.blocks_per_state:
            raise ValueError(f"a chunk that starts at {chunk.start} needs a state")
        if chunk.state_writes:
            ends, end = [write.end for write in chunk.state_writes], chunk.start + chunk.num_tokens
            if any(first >= second for first, second in pairwise([chunk.start, *ends, end + 1])):
                raise ValueError(f"state writes must ascend in ({chunk.start}, {end}], got {ends}")
            written += [write.slot for write in chunk.state_writes]
    for slot in (*read, *written):
        if len(slot) != traits.blocks_per_state:
            raise ValueError(f"a state takes {traits.blocks_per_state} blocks, got {len(slot)}")
        _check_range("block", slot, traits.num_blocks)
    taken = {block for slot in read for block in slot}
    for block in chain.from_iterable(written):
        if block in taken:
            raise ValueError(f"a state is written to block {block}, which another one uses")
        taken.add(block)


def _check_range(what: str, values: Collection[int], limit: int) -> None:
    if values and not (min(values) >= 0 and max(values) < limit):
        stray = next(value for value in values if not 0 <= value < limit)
        raise ValueError(f"{what} must be in [0, {limit}), got {stray}")
