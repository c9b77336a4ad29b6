"""Decides whether a model should guess, and how far. It is told durations, and has no clock.

Time is counted in the target's steps, so an idle worker earns no trials.
"""

from collections import defaultdict
from dataclasses import dataclass

from stanchion_worker.speculation.step_costs import Prices, StepCosts, load_of

_TRIAL_SHARE = 0.015  # of all time, which a model that never pays may go on costing
_TRIAL_STEPS = 3.0  # what a trial may lose
_MAX_SAVED_STEPS = 12.0  # what a model that has stopped paying may lose
_MAX_READING_STEPS = 200.0  # the savings that long prompts can draw on
_HOPED_HIT_RATE = 0.7  # a trial is worth making if it would pay at this rate
_HOPED_ANSWER_TOKENS = 512
_MIN_SLICE_TOKENS = 32
_PACE_RENEWAL = 0.05  # the share of each step in the averages that give the pace


@dataclass(slots=True)
class _Account:
    """Of one load."""

    balance: float = _TRIAL_STEPS
    pause: float = 0.0  # steps still to sit out
    round_s: float = 0.0
    # Averages of a step with its drafts, in plain steps: how long it takes, and what it yields.
    time_taken: float = 1.5
    tokens_given: float = 2.25


class Payoff:
    def __init__(self) -> None:
        self._costs = StepCosts()
        self._accounts: dict[int, _Account] = defaultdict(_Account)
        # Reading a prompt pays only over its whole answer, so it has an account of its own.
        self._reading_balance_s = 0.0
        self._read_tokens = self._read_s = 0.0
        # It fades, or one stall could put an end to reading, and so to measuring it.
        self._trust_in_reads = 1.0

    def offer(self, num_sequences: int) -> Prices | None:
        """The terms for guessing before the next step. None if it is not worth a try."""
        prices = self._costs.prices(num_sequences)
        if prices is None or self._account(prices).pause > 0 or _hoped_gain_s(prices) <= 0:
            return None
        return prices

    def is_worth_verifying(self, prices: Prices, chance: float) -> bool:
        """`chance` is that of a guess and of all before it in its draft."""
        return chance * self._worth_s(prices) > prices.row_s

    def is_worth_a_round(self, prices: Prices, chances: list[float]) -> bool:
        """`chances` are those that the round's guesses are expected to have."""
        gains = (chance * self._worth_s(prices) - prices.row_s for chance in chances)
        return sum(max(gain, 0) for gain in gains) > self._account(prices).round_s

    def is_worth_reading(
        self, prices: Prices, num_unread: int, num_left: int, *, has_begun: bool
    ) -> bool:
        """`num_left` is the most that the answer may still have."""
        cost_s = num_unread * self._trust_in_reads * self._read_s / max(self._read_tokens, 1)
        if cost_s > _hoped_gain_s(prices) * min(num_left, _HOPED_ANSWER_TOKENS):
            return False
        has_credit = self._reading_balance_s > -_TRIAL_STEPS * prices.step_s
        return has_begun or has_credit or cost_s <= prices.token_s

    def slice_tokens(self, prices: Prices) -> int:
        """How much may be read before one step: no stream waits more than a step longer."""
        if self._read_s <= 0:
            return _MIN_SLICE_TOKENS
        return max(int(prices.step_s * self._read_tokens / self._read_s), _MIN_SLICE_TOKENS)

    def note_step(
        self, num_sequences: int, num_rows: int, duration_s: float, *, only_decodes: bool
    ) -> None:
        self._reading_balance_s += _TRIAL_SHARE * duration_s
        self._trust_in_reads *= 0.999
        if not only_decodes:
            self._costs.note_prompts(num_rows, duration_s)
            return
        self._costs.note_decode(num_sequences, num_rows, duration_s)
        account = self._accounts[load_of(num_sequences)]
        account.pause = max(account.pause - 1, 0)

    def note_read(self, prices: Prices, num_tokens: int, duration_s: float) -> None:
        kept, self._trust_in_reads = 0.8 * self._trust_in_reads, 1.0
        self._read_tokens = kept * self._read_tokens + num_tokens
        self._read_s = kept * self._read_s + duration_s
        saved_s = min(self._reading_balance_s, _MAX_READING_STEPS * prices.step_s)
        self._reading_balance_s = saved_s - duration_s

    def note_round(self, prices: Prices, duration_s: float) -> None:
        account = self._account(prices)
        account.round_s += 0.25 * (min(duration_s, 2 * prices.step_s) - account.round_s)

    def note_outcome(self, prices: Prices, spent_s: float, num_rows: int, num_right: int) -> None:
        """Of one step's drafts, which took `spent_s` to guess."""
        prices = self._costs.prices(prices.num_sequences) or prices  # the step has taught more
        gain_s = num_right * prices.token_s - num_rows * prices.row_s - spent_s
        self._reading_balance_s += gain_s
        account = self._account(prices)
        time_taken = 1 + (num_rows * prices.row_s + min(spent_s, prices.step_s)) / prices.step_s
        tokens_given = 1 + num_right / prices.num_sequences
        account.time_taken += _PACE_RENEWAL * (time_taken - account.time_taken)
        account.tokens_given += _PACE_RENEWAL * (tokens_given - account.tokens_given)
        account.balance = min(account.balance + gain_s / prices.step_s, _MAX_SAVED_STEPS)
        if account.balance < 0:
            self.back_off(prices)

    def back_off(self, prices: Prices) -> None:
        """For so long that the trial's loss is a small share of the time."""
        account = self._account(prices)
        # A process that was stopped in the middle of a round must not sit out for hours.
        loss = _TRIAL_STEPS + min(max(-account.balance, 0), _MAX_SAVED_STEPS)
        account.balance, account.pause = _TRIAL_STEPS, loss / _TRIAL_SHARE

    def _worth_s(self, prices: Prices) -> float:
        """What a token costs at the pace that drafts have reached. A dearer one slows that pace."""
        account = self._account(prices)
        return prices.token_s * min(account.time_taken / account.tokens_given, 1)

    def _account(self, prices: Prices) -> _Account:
        return self._accounts[load_of(prices.num_sequences)]


def _hoped_gain_s(prices: Prices) -> float:
    """For each token of an answer, of which about half are then guessed."""
    return (_HOPED_HIT_RATE * prices.token_s - prices.row_s) / 2
