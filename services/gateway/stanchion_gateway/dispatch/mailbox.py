"""What a request's sequences have yielded and its client has not yet read."""

import asyncio
from dataclasses import dataclass, field

from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.sequences import FinishReason, TokenLogprobs

_MAX_UNREAD_TOKENS = 4096


@dataclass(slots=True)
class Update:
    """What a sequence has yielded since it was last read. Nothing is ever repeated."""

    index: int  # into the specs that the generation was started with
    token_ids: list[int]  # a final stop token included
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one per token, if asked for
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first update; from token 1 on
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    vector: bytes = b""  # an encoder's result, in the sequence's only update
    fingerprints: frozenset[str] = frozenset()  # of the workers that computed it
    weights_id: str = ""


class Mailbox:
    def __init__(self) -> None:
        self._updates: dict[int, Update] = {}
        self._num_tokens = 0
        self._problem: Problem | None = None
        self._reader: asyncio.Future[None] | None = None
        self.quiet_s = 0.0

    @property
    def is_empty(self) -> bool:
        return not self._updates and self._problem is None

    @property
    def is_full(self) -> bool:
        return self._num_tokens >= _MAX_UNREAD_TOKENS

    @property
    def is_neglected(self) -> bool:
        """One long prompt's logprobs fill it at once, however fast the client reads."""
        return self.is_full and self._reader is None

    def put(self, update: Update) -> None:
        self._num_tokens += len(update.token_ids) + len(update.prompt_logprobs or ())
        if unread := self._updates.get(update.index):
            unread.token_ids += update.token_ids
            unread.logprobs += update.logprobs
            unread.fingerprints |= update.fingerprints
            unread.finish_reason = update.finish_reason
        else:
            self._updates[update.index] = update
        self.wake()

    def fail(self, problem: Problem) -> None:
        self._problem = problem
        self.wake()

    def discard(self, index: int) -> None:
        self._updates.pop(index, None)

    def wake(self) -> None:
        self.quiet_s = 0.0
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def wait(self) -> None:
        if self.is_empty:
            self._reader = asyncio.get_running_loop().create_future()
            try:
                await self._reader
            finally:
                self._reader = None

    def raise_if_failed(self) -> None:
        if self._problem is not None:
            raise RequestError(self._problem)

    def take(self) -> list[Update]:
        """What was generated before a failure is delivered before it."""
        if not self._updates:
            self.raise_if_failed()
        updates, self._updates, self._num_tokens = list(self._updates.values()), {}, 0
        return updates
