"""Learns from the target's steps what a token is worth, and what verifying a guess costs."""

from collections import defaultdict
from dataclasses import dataclass

FREE_ROWS = 8  # up to about here a step is bound by reading the weights
_MIN_PROMPT_ROWS = 32  # for a step to show the speed of arithmetic
_KEPT = 0.99  # of the evidence, by a step that adds some
_KEPT_IDLE = 0.998  # by one that adds none, so that rows which seemed dear are tried again


@dataclass(frozen=True, slots=True)
class Prices:
    """Of a step in which that many sequences decode."""

    num_sequences: int
    step_s: float  # without any draft
    row_s: float  # for each token of a draft

    @property
    def token_s(self) -> float:
        """What a right guess saves."""
        return self.step_s / self.num_sequences


@dataclass(slots=True)
class _Fit:
    """Least squares on the changes between consecutive steps, in which the context cancels."""

    step_s: float = 0.0
    squares: float = 0.0  # of the changes in rows
    products: float = 0.0  # of those with the changes in time

    def learn(self, prices: Prices, more_rows: int, more_s: float) -> None:
        # The more is known, the more of a surprise is put down to a stall of the machine.
        doubt = min(8 * _prior_weight(prices.num_sequences) / (self.squares + 1), 1)
        most_s = prices.step_s / 2 + doubt * abs(more_rows) * prices.token_s
        expected_s = more_rows * prices.row_s
        more_s = min(max(more_s, expected_s - most_s), expected_s + most_s)
        kept = _KEPT if more_rows else _KEPT_IDLE
        self.squares = kept * self.squares + more_rows**2
        self.products = kept * self.products + more_rows * more_s


def _prior_weight(num_sequences: int) -> int:
    """What is expected of a row counts as much as two changes of one row in every sequence."""
    return 2 * num_sequences**2


def load_of(num_sequences: int) -> int:
    """Loads within a factor of two are judged together."""
    return num_sequences.bit_length()


class StepCosts:
    def __init__(self) -> None:
        self._fits: dict[int, _Fit] = defaultdict(_Fit)
        self._last = (0, 0, 0.0)  # the sequences, rows and duration of a step that only decoded
        self._prompt_rows = self._prompt_s = 0.0

    def prices(self, num_sequences: int) -> Prices | None:
        """None until a step at such a load has been seen."""
        fit = self._fits[load_of(num_sequences)]
        if fit.step_s <= 0:
            return None
        weight = _prior_weight(num_sequences)
        expected = self._expected_row_s(num_sequences, fit.step_s)
        row_s = (fit.products + weight * expected) / (fit.squares + weight)
        return Prices(num_sequences, fit.step_s, min(max(row_s, 0), fit.step_s / num_sequences))

    def note_prompts(self, num_rows: int, duration_s: float) -> None:
        """A step that did more than decode."""
        self._last = (0, 0, 0.0)
        if num_rows >= _MIN_PROMPT_ROWS:
            self._prompt_rows = 0.8 * self._prompt_rows + num_rows
            self._prompt_s = 0.8 * self._prompt_s + duration_s

    def note_decode(self, num_sequences: int, num_rows: int, duration_s: float) -> None:
        fit = self._fits[load_of(num_sequences)]
        last_sequences, last_rows, last_s = self._last
        self._last = num_sequences, num_rows, duration_s
        if (prices := self.prices(num_sequences)) is None:
            fit.step_s = duration_s
            return
        change = num_rows - last_rows if last_sequences == num_sequences else 0
        fit.learn(prices, change, duration_s - last_s)
        row_s = (self.prices(num_sequences) or prices).row_s
        drafts_s = row_s * (num_rows - num_sequences)
        plain_s = max(duration_s - drafts_s, duration_s * num_sequences / num_rows)
        fit.step_s += 0.25 * (min(plain_s, 2 * fit.step_s) - fit.step_s)

    def _expected_row_s(self, num_sequences: int, step_s: float) -> float:
        """A row's arithmetic hides behind the reading of weights, until it fills the step."""
        arithmetic_s = step_s / max(num_sequences, FREE_ROWS)
        if self._prompt_rows:
            arithmetic_s = min(arithmetic_s, self._prompt_s / self._prompt_rows)
        return arithmetic_s * min(2 * num_sequences * arithmetic_s / step_s, 1)
