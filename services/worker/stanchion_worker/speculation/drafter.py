"""Has a proposer guess for as long as that pays, and keeps its failures from the sequences."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from stanchion_shared.prefixes import common_length
from stanchion_worker.plan import Draw, Sample, StepPlan
from stanchion_worker.runner import DeviceError
from stanchion_worker.speculation.confidence import Confidence, Grade, grade, with_logprobs
from stanchion_worker.speculation.payoff import Payoff
from stanchion_worker.speculation.proposer import Drafted, Progress, Proposer, Question
from stanchion_worker.speculation.step_costs import Prices

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Wish:
    """A sequence that has new tokens, and could use a draft."""

    sequence: Drafted
    num_left: int  # the most tokens that its answer may still have
    stop_ids: Collection[int]
    # How the target would draw after a draft. With the same random point, alike models agree.
    draw_after: Callable[[list[int]], Draw]
    reserve: Callable[[int], bool]  # see `Question`


@dataclass(slots=True)
class _Draft:
    wish: Wish
    start: int  # the position of its first token
    token_ids: list[int] = field(default_factory=list)  # those worth verifying
    guesses: list[tuple[int, Grade]] = field(default_factory=list)  # perhaps one more
    chance: float = 1.0  # that all of `token_ids` are right


@dataclass(frozen=True, slots=True)
class _Bet:
    """One step's drafts, until the step shows what they were worth."""

    prices: Prices
    drafts: list[_Draft]
    spent_s: float


class Drafter:
    def __init__(
        self, proposer: Proposer, num_tokens: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`num_tokens` is the size of the target's vocabulary."""
        self._proposer = proposer
        self._num_tokens = num_tokens
        self._clock = clock
        self._payoff = Payoff()
        self._confidence = Confidence()
        self._being_read: set[Drafted] = set()
        self._bet: _Bet | None = None
        self._num_failures = 0

    def offer(self, num_sequences: int) -> Prices | None:
        """None unless drafts may pay while that many sequences decode."""
        return self._payoff.offer(num_sequences)

    def draft(self, prices: Prices, wishes: list[Wish], limit: int) -> dict[Drafted, list[int]]:
        with self._contained():
            drafts = [_Draft(x, len(x.sequence.token_ids)) for x in self._catch_up(prices, wishes)]
            started_at, growing = self._clock(), drafts
            while growing:
                growing = self._extend(prices, growing, limit)
            self._bet = _Bet(prices, drafts, self._clock() - started_at)
            return {draft.wish.sequence: draft.token_ids for draft in drafts}
        self._payoff.back_off(prices)
        return {}

    def observe(
        self,
        plan: StepPlan,
        progress: Sequence[Progress | None],
        duration_s: float,
        *,
        only_decodes: bool,
    ) -> None:
        num_chunks, num_rows = len(plan.chunks), len(plan.token_ids)
        self._payoff.note_step(num_chunks, num_rows, duration_s, only_decodes=only_decodes)
        bet, self._bet = self._bet, None
        if bet and bet.drafts:
            num_rows = sum(len(draft.token_ids) for draft in bet.drafts)
            num_right = sum(map(self._judge, bet.drafts))
            self._payoff.note_outcome(bet.prices, bet.spent_s, num_rows, num_right)
        with self._contained():
            self._proposer.observe(plan, progress)

    def forget(self, sequence: Drafted) -> None:
        self._being_read.discard(sequence)
        with self._contained():
            self._proposer.forget(sequence)

    def _catch_up(self, prices: Prices, wishes: list[Wish]) -> list[Wish]:
        """Reads one slice, of those that lack least. Returns the ones that lack nothing."""
        lacking = [(self._proposer.num_unread(wish.sequence), wish) for wish in wishes]
        able = [(count, wish) for count, wish in lacking if count is not None]
        ready, room = [], self._payoff.slice_tokens(prices)
        for num_unread, wish in sorted(able, key=lambda pair: pair[0]):
            sequence, has_begun = wish.sequence, wish.sequence in self._being_read
            if num_unread:
                if not room or not self._payoff.is_worth_reading(
                    prices, num_unread, wish.num_left, has_begun=has_begun
                ):
                    continue
                self._being_read.add(sequence)
                started_at = self._clock()
                if count := self._proposer.read(sequence, min(num_unread, room)):
                    self._payoff.note_read(prices, count, self._clock() - started_at)
                room -= count
                if self._proposer.num_unread(sequence) != 0:
                    continue
            self._being_read.discard(sequence)
            ready.append(wish)
        return ready

    def _extend(self, prices: Prices, drafts: list[_Draft], limit: int) -> list[_Draft]:
        """One round. Returns the drafts that are worth another."""
        questions = [_question(draft) for draft in drafts]
        started_at = self._clock()
        answers = self._proposer.guess(questions)
        self._payoff.note_round(prices, self._clock() - started_at)
        growing, chances = [], []
        for draft, question, answer in zip(drafts, questions, answers, strict=True):
            if not isinstance(answer, Sample) or not 0 <= answer.token_id < self._num_tokens:
                continue
            graded = grade(answer, question.draw.sampling.temperature)
            draft.guesses.append((answer.token_id, graded))
            draft.chance *= self._confidence.chance(graded)
            # Nothing follows a stop token, so its row would be of no use.
            if answer.token_id in draft.wish.stop_ids:
                continue
            if not self._payoff.is_worth_verifying(prices, draft.chance):
                continue
            draft.token_ids.append(answer.token_id)
            if len(draft.token_ids) < min(limit, draft.wish.num_left - 1):
                growing.append(draft)
                chances.append(draft.chance * self._confidence.chance(Grade(graded.is_sampled)))
        return growing if self._payoff.is_worth_a_round(prices, chances) else []

    def _judge(self, draft: _Draft) -> int:
        """Learns from the tokens that the step gave. Returns how many steps the draft saved."""
        new_ids = draft.wish.sequence.token_ids[draft.start :]
        for (guessed, graded), drawn in zip(draft.guesses, new_ids, strict=False):
            self._confidence.learn(graded, was_right=guessed == drawn)
            if guessed != drawn:
                break
        return common_length(draft.token_ids, new_ids, max(len(new_ids) - 1, 0))

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except Exception:
            self._num_failures += 1
            if self._num_failures.bit_count() == 1:  # ever more seldom
                message = "Guessing has failed %d time(s), which costs only speed"
                log.warning(message, self._num_failures, exc_info=True)


def _question(draft: _Draft) -> Question:
    wish, draft_ids = draft.wish, list(draft.token_ids)
    draw = with_logprobs(wish.draw_after(draft_ids))
    return Question(wish.sequence, draft_ids, draw, wish.reserve)
