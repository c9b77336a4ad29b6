"""Holds a request to its key's limits, and counts what it used."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from stanchion_gateway.dispatch.usage import UsageTable
from stanchion_gateway.keys.keyring import Key, Keyring
from stanchion_gateway.keys.rate_limits import RateLimits
from stanchion_gateway.pipeline.events import NO_USAGE, Usage
from stanchion_gateway.pipeline.observation import current_observation
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_shared.errors import RequestError, unavailable
from stanchion_shared.hints import Hints


@dataclass
class Bill:
    """Of a request that has been admitted. It must be settled, however the request ends."""

    key: Key
    model: str
    num_paid_tokens: int
    is_bulk: bool = False
    usage: Usage = NO_USAGE  # for the request to fill in, as is the next
    audio_seconds: int = 0


class Meter:
    def __init__(self, keyring: Keyring, hints: Hints, usage: UsageTable) -> None:
        self.keyring = keyring
        self.usage = usage
        self._limits = RateLimits(hints)

    def allowed_models(self, caller: Caller) -> Collection[str] | None:
        return self._key(caller).models

    async def admit(
        self, caller: Caller, model: str, num_prompt_tokens: int, max_answer_tokens: int = 0
    ) -> Bill:
        """Bulk work waits for its turn. Any other request that is over a limit is refused."""
        bill = self.reopen(caller, model, num_prompt_tokens)
        row, seen = self.usage.row(bill.key.name, model), current_observation()
        if caller.is_background:
            bill.is_bulk = max_answer_tokens > 0
            bill.num_paid_tokens = await self._limits.await_turn(
                partial(self._key, caller), num_prompt_tokens, max_answer_tokens
            )
        else:
            seen.headers, refusal = await self._limits.admit(bill.key, num_prompt_tokens)
            if refusal:
                row.rate_limited += 1
                raise RequestError(refusal)
        row.requests += 1
        return bill

    async def foresee(self, caller: Caller, model: str, num_prompt_tokens: int) -> None:
        """Refuses now, before costly work, a request that `admit` would refuse after it."""
        if caller.is_background:
            return
        key = self.reopen(caller, model, num_prompt_tokens).key
        headers, refusal = await self._limits.admit(key, num_prompt_tokens, pays=False)
        if refusal:
            current_observation().headers = headers
            self.usage.row(key.name, model).rate_limited += 1
            raise RequestError(refusal)

    def reopen(self, caller: Caller, model: str, num_prompt_tokens: int) -> Bill:
        """For a request that was admitted earlier, by any gateway."""
        key, seen = self._key(caller), current_observation()
        seen.key_name, seen.model = seen.key_name or key.name, model
        return Bill(key, model, num_prompt_tokens)

    async def settle(self, bill: Bill) -> None:
        usage, row = bill.usage, self.usage.row(bill.key.name, bill.model)
        current_observation().usage = usage
        row.prompt_tokens += usage.num_prompt_tokens
        row.cached_tokens += usage.num_cached_tokens
        row.generated_tokens += usage.num_completion_tokens
        row.audio_seconds += bill.audio_seconds
        if bill.is_bulk and usage.num_completion_tokens:
            self._limits.note_bulk_answer(bill.key, usage.num_completion_tokens)
        num_used = usage.num_prompt_tokens + usage.num_completion_tokens
        await self._limits.settle(bill.key, num_used - bill.num_paid_tokens)

    def _key(self, caller: Caller) -> Key:
        if (key := self.keyring.of_tenant(caller.tenant)) is None:
            # Not a 401, so that stored work waits for the key to return.
            raise unavailable("The request's key has been removed", code="key_removed")
        return key
