"""A key's requests and tokens a minute, as token buckets that all gateways share.

A request pays for its prompt when it is admitted, and for its answer when it ends. So an answer is
never cut, and a key that has overdrawn waits until its debt has run off.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from stanchion_gateway.keys.keyring import Key
from stanchion_gateway.keys.tenants import name_id
from stanchion_shared.errors import Problem
from stanchion_shared.hints import Hints, HintsError, MemoryHints
from stanchion_shared.hints.base import Draw

_REST_S = 5.0  # for a Redis that failed, or every request would wait out its timeout
_BULK_RESERVE = 0.5  # the part of a bucket that bulk work leaves to the key's other requests
_MAX_BULK_PAUSE_S = 1.0


class Verdict(NamedTuple):
    headers: dict[str, str]
    refusal: Problem | None = None


class RateLimits:
    def __init__(self, hints: Hints, clock: Callable[[], float] = time.monotonic) -> None:
        self._shared = hints
        self._own = MemoryHints(clock)  # while Redis is away, each gateway counts alone
        self._clock = clock
        self._rests_until = -math.inf
        self._bulk_turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._bulk_answers: dict[str, int] = {}  # by name, the tokens that the next may have

    async def admit(self, key: Key, num_tokens: int, *, pays: bool = True) -> Verdict:
        if not (draws := _draws(key, num_tokens, lambda _, amount: amount)):
            return Verdict({})
        if not pays:
            draws = {unit: draw._replace(amount=0) for unit, draw in draws.items()}
        is_granted, levels = await self._draw(draws)
        headers = _headers(draws, levels)
        if is_granted:
            return Verdict(headers)
        waits = _waits(draws, levels)
        unit = max(waits, key=waits.__getitem__)
        limit = f"The key {key.name} may use {draws[unit].per_minute} {unit} a minute"
        if draws[unit].needed > draws[unit].per_minute:
            message = f"{limit}, and this prompt has {num_tokens}; shorten it."
            problem = Problem(429, "rate_limit_exceeded", message)
            return Verdict(headers | {"x-should-retry": "false"}, problem)
        wait_s = math.ceil(waits[unit])
        message = f"{limit}. Please try again in {wait_s}s."
        return Verdict(headers, Problem(429, "rate_limit_exceeded", message, retry_after_s=wait_s))

    async def await_turn(
        self, current_key: Callable[[], Key], num_prompt_tokens: int, max_answer_tokens: int
    ) -> int:
        """For bulk work, which also pays for its likely answer. Returns the tokens that it paid.

        The key is asked for again and again, since its limits may be changed.
        """

        def needed(limit: int, amount: int) -> float:
            return min(amount + limit * _BULK_RESERVE, limit)

        async with self._bulk_turns[current_key().name]:
            while True:
                key = current_key()
                likely = self._bulk_answers.get(key.name, max_answer_tokens)
                num_tokens = num_prompt_tokens + min(likely, max_answer_tokens, _spare(key))
                if not (draws := _draws(key, num_tokens, needed)):
                    return num_tokens
                is_granted, levels = await self._draw(draws)
                if is_granted:
                    return num_tokens
                await asyncio.sleep(min(max(_waits(draws, levels).values()), _MAX_BULK_PAUSE_S))

    def note_bulk_answer(self, key: Key, num_tokens: int) -> None:
        """The estimate rises at once, and falls slowly."""
        self._bulk_answers[key.name] = max(num_tokens, self._bulk_answers.get(key.name, 0) * 7 // 8)

    async def settle(self, key: Key, num_tokens: int) -> None:
        """For what a request used beyond what it has paid for. Less than nothing is a refund."""
        if num_tokens and (draw := _draws(key, num_tokens, lambda *_: -math.inf).get("tokens")):
            await self._draw({"tokens": draw})

    async def _draw(self, draws: dict[str, Draw]) -> tuple[bool, list[float]]:
        if self._clock() >= self._rests_until:
            try:
                return await self._shared.draw(list(draws.values()))
            except HintsError:
                self._rests_until = self._clock() + _REST_S
        return await self._own.draw(list(draws.values()))


def _spare(key: Key) -> int:
    """The most that bulk work pays ahead, so that an estimate alone never takes the reserve."""
    return int((key.tokens_per_minute or 0) * (1 - _BULK_RESERVE))


def _draws(key: Key, num_tokens: int, needed: Callable[[int, int], float]) -> dict[str, Draw]:
    costs = ("requests", key.requests_per_minute, 1), ("tokens", key.tokens_per_minute, num_tokens)
    return {
        unit: Draw(f"{name_id(key.name)}:{unit}", limit, amount, needed(limit, amount))
        for unit, limit, amount in costs
        if limit is not None
    }


def _waits(draws: dict[str, Draw], levels: list[float]) -> dict[str, float]:
    """Seconds until each bucket has what is needed."""
    return {
        unit: math.inf if draw.needed > draw.per_minute else _refill_s(draw, level, draw.needed)
        for (unit, draw), level in zip(draws.items(), levels, strict=True)
    }


def _refill_s(draw: Draw, level: float, wanted: float) -> float:
    return 60 * (wanted - level) / draw.per_minute


def _headers(draws: dict[str, Draw], levels: list[float]) -> dict[str, str]:
    headers = {}
    for (unit, draw), level in zip(draws.items(), levels, strict=True):
        headers[f"x-ratelimit-limit-{unit}"] = str(draw.per_minute)
        headers[f"x-ratelimit-remaining-{unit}"] = str(max(math.floor(level), 0))
        headers[f"x-ratelimit-reset-{unit}"] = _duration(_refill_s(draw, level, draw.per_minute))
    return headers


def _duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s, 6m0s."""
    if (milliseconds := round(seconds * 1000)) < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"
