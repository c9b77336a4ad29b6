"""One step's work, as plain data."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from stanchion_shared.wire.sequences import Sampling, TokenLogprobs

# [ceil(vocab_size / 32)]; bit `t % 32` of word `t // 32` allows token `t`.
TokenMask = NDArray[np.int32]


class Window(msgspec.Struct, frozen=True):
    """A token sees no more tokens than `size`, itself included."""

    size: int
    is_fixed: bool = False  # it does not slide, but begins at a multiple of its size

    def start(self, position: int) -> int:
        """The first position that the token at this one sees."""
        if self.is_fixed:
            return position - position % self.size
        return max(position + 1 - self.size, 0)


class StateWrite(msgspec.Struct, frozen=True):
    """Asks that the recurrent state of the tokens before `end` be left in a slot."""

    end: int  # after the chunk's start, and at most its end
    slot: list[int]  # blocks that nothing else in the step reads or writes


class ImageRows(msgspec.Struct, frozen=True):
    """What a vision tower gives some of a step's tokens, in place of their embeddings."""

    rows: list[int]  # ascending indices into `StepPlan.token_ids`
    values: bytes  # float32, [rows, the tower's width]


class Chunk(msgspec.Struct, frozen=True):
    """Consecutive tokens of one sequence, which attend to all that precedes them.

    Each group of layers has a block table. Its entries before the window of the chunk's first
    token are stale: like slots that are not yet written, they may hold any bytes.
    """

    start: int  # the position of the first; everything before it is in the cache
    num_tokens: int
    block_table: list[int]  # covers at least `start + num_tokens` positions; the rest is scratch
    further_tables: tuple[list[int], ...] = ()  # the same, for each group after the first
    # The slot that holds the recurrent state at `start`. It is only read, so a step can be run
    # again. None at position 0, where the state is zeros.
    state: list[int] | None = None
    state_writes: tuple[StateWrite, ...] = ()  # by ascending `end`
    adapter: int = 0  # the slot of its LoRA adapter, from 1
    # For each of rope's three axes, each token's place. None stands for its position on all.
    rope_places: tuple[list[int], list[int], list[int]] | None = None
    # Runs of positions, as (start, end), whose tokens see all of their run. None ends after the
    # chunk does. Only layers that `see_ahead` heed them.
    two_way_runs: tuple[tuple[int, int], ...] = ()

    def table(self, group: int) -> list[int]:
        return self.further_tables[group - 1] if group else self.block_table


class BlockCopy(msgspec.Struct, frozen=True):
    source: int
    destination: int
    num_tokens: int  # from the start of the block. In a pool that groups share, copy all its bytes


class StepPlan(msgspec.Struct, frozen=True):
    token_ids: list[int]  # of all chunks, end to end
    chunks: list[Chunk]
    copies: list[BlockCopy]  # made first, in this order; a source may be overwritten afterwards
    logit_rows: list[int]  # ascending indices into `token_ids`; may be empty
    # Given only to a runner that `has_mtp`, and makes this a step of that layer alone. Each token
    # is the successor of its position's, and goes with this row of the hidden states that were
    # kept last: all of a step of the model's, or the logit rows of such a step, if it had any.
    hidden_rows: list[int] | None = None
    images: list[ImageRows] = []


@dataclass(slots=True)
class Draw:
    """Asks for one token from one row of logits."""

    row: int  # an index into `StepPlan.logit_rows`; several draws may share one
    sampling: Sampling
    choice: int = 0
    position: int = 0  # how many tokens were generated before this one
    mask: TokenMask | None = None
    prompt_ids: Set[int] = frozenset()  # given only with a repetition penalty
    output_counts: Mapping[int, int] = field(default_factory=dict)  # given only with penalties
    given_token_id: int | None = None  # draw nothing, and report this token's logprobs
    # Only for a speech model, and with a mask. If the allowed tokens from this one on are together
    # likelier than any other that is allowed, one of them is drawn.
    first_timestamp_id: int | None = None


@dataclass(slots=True)
class Sample:
    token_id: int
    logprobs: TokenLogprobs | None = None


@dataclass(slots=True)
class DrawFailure:
    """The row holds NaN or infinity, or the mask allows no token."""

    reason: str
