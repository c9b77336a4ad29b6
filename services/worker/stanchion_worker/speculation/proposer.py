"""What the engine asks of a model that guesses: a draft model, or multi-token layers.

A proposer only computes. `Drafter` decides when and how far, and times the calls. Any
exception but `DeviceError` costs no more than the guesses, and the proposer must stay usable.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from stanchion_shared.wire.hashing import PrefixKey
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan


class Drafted(Protocol):
    """One of the engine's sequences, which only the engine changes. It may be a dict's key."""

    @property
    def token_ids(self) -> list[int]:
        """The prompt and all that was generated. They only ever grow."""

    @property
    def prefix_key(self) -> PrefixKey: ...

    @property
    def return_points(self) -> ReturnPoints: ...


@dataclass(frozen=True, slots=True)
class Progress:
    """What became of one chunk of a step."""

    sequence: Drafted  # with the tokens that the step gave it
    # Of the chunk's first tokens. The others were a wrong draft, or will be computed again. Each
    # that is kept has its successor in `token_ids`, unless the request allowed no more tokens.
    num_kept: int


@dataclass(frozen=True, slots=True)
class Question:
    """Asks for the token that follows a sequence's tokens and the draft so far."""

    sequence: Drafted
    draft_ids: list[int]  # empty in the first round after a step, then one longer in each
    draw: Draw  # for the proposer's own logits; it may set `row` to where they are
    # Tries to make the target's own block tables cover that many of the sequence's tokens.
    reserve: Callable[[int], bool] = lambda _: False


class Proposer(ABC):
    @abstractmethod
    def guess(self, questions: Sequence[Question]) -> Sequence[Sample | DrawFailure | None]:
        """One round of a draft. None where it has no answer, which ends that sequence's draft.

        A round holds some of the previous round's sequences. A sequence may be left out after
        any number of steps, and the engine may verify another draft than the one guessed.
        """

    @abstractmethod
    def forget(self, sequence: Drafted) -> None:
        """The sequence has ended or was preempted. It may be one that was never seen."""

    def observe(self, plan: StepPlan, progress: Sequence[Progress | None]) -> None:  # noqa: B027
        """Follows every step that succeeded, before any other call and before the next step.

        `progress` matches `plan.chunks`, with None for a sequence that failed. One that ended
        in this step is forgotten only afterwards, and nobody has taken its blocks yet. After a
        cache hit a sequence's first chunk starts beyond 0, also when it returns from a preemption.
        """

    def num_unread(self, sequence: Drafted) -> int | None:
        """How many tokens must be `read` before it can guess. None if it cannot guess now."""
        return 0

    def read(self, sequence: Drafted, num_tokens: int) -> int:
        """Catches up by at most that many of the unread tokens. Returns by how many."""
        return 0
