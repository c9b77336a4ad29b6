"""How much one step may compute."""

import math
from dataclasses import dataclass

TARGET_STEP_S = 0.15  # while a stream is waiting for its next token
_MIN_COST = 32.0


@dataclass(slots=True)
class Allowance:
    """What is left of one step. A token costs 1, plus its share for the context it attends to."""

    num_tokens: int
    cost: float
    context_per_token: float
    spent: float = 0.0

    @property
    def is_spent(self) -> bool:
        return self.num_tokens <= 0 or self.spent >= self.cost

    def affordable(self, start: int) -> int:
        """How many tokens from position `start` fit, by solving `spend`'s cost for their number."""
        if self.spent >= self.cost:
            return 0
        if math.isinf(self.cost):
            return self.num_tokens
        base = self.context_per_token + start
        root = math.sqrt(base * base + 2 * self.context_per_token * (self.cost - self.spent))
        return min(self.num_tokens, max(1, int(root - base)))

    def spend(self, start: int, num_tokens: int) -> None:
        self.num_tokens -= num_tokens
        self.spent += num_tokens * (1 + (start + num_tokens / 2) / self.context_per_token)


class StepBudget:
    """Learns this machine's speed, so that a long prompt never stalls the streams beside it."""

    def __init__(self, max_tokens: int, context_per_token: float) -> None:
        self.max_tokens = max_tokens
        self.token_limit = max_tokens  # lower for a while after the device ran out of memory
        self._context_per_token = context_per_token
        self._cost_per_s = 4 * _MIN_COST / TARGET_STEP_S

    def open(self, decoding_starts: list[int]) -> Allowance:
        """Returns what is left for prompts after one token at each of `decoding_starts`."""
        allowance = Allowance(self.token_limit, math.inf, self._context_per_token)
        if count := len(decoding_starts):
            allowance.num_tokens -= count
            allowance.spent = count + sum(decoding_starts) / self._context_per_token
            # Prompts get as much as the streams take, even past the target, or they would starve.
            floor = allowance.spent + max(allowance.spent, _MIN_COST)
            allowance.cost = max(self._cost_per_s * TARGET_STEP_S, floor)
        return allowance

    def open_between_decodes(self) -> Allowance:
        """For a step of prompts alone, during which the streams wait."""
        allowance = self.open([])
        self.keep_short(allowance)
        return allowance

    def keep_short(self, allowance: Allowance) -> None:
        """Holds the rest of a step to the target, as is done from the start beside streams."""
        if math.isinf(allowance.cost):
            allowance.cost = max(self._cost_per_s * TARGET_STEP_S, _MIN_COST)

    def observe(self, cost: float, duration_s: float) -> None:
        self.token_limit = min(self.token_limit + 1, self.max_tokens)
        # Smaller steps are bound by memory, and say nothing about the speed of a full one.
        if cost >= _MIN_COST and duration_s > 0:
            self._cost_per_s += 0.3 * (
                min(cost / duration_s, 4 * self._cost_per_s) - self._cost_per_s
            )
