"""What a background response has generated so far, and the events that tell of it.

Commits are numbered, and each number can be written once. A client is sent only events that are
committed, and whoever goes on with the response starts from the committed tokens. So the text and
the events' numbers never depend on which gateways ran it, or on two of them trying at once.
Cancelling is a last commit like any other, which any gateway can write.
"""

import asyncio

import msgspec

from stanchion_gateway.conversations.stored import StoredResponse, StoredResponses
from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.protocols.responses.event_stream import (
    interrupted,
    response_in,
    split_events,
)
from stanchion_gateway.storage.base import ConflictError
from stanchion_gateway.storage.documents import pack, unpack
from stanchion_shared.errors import Problem
from stanchion_shared.wire.sequences import TokenLogprobs

_LEAST_LOGPROB = -9999.0  # as in replies, since JSON has no infinity


class Tokens(msgspec.Struct, omit_defaults=True):
    """An `Update`, in a form that stays as it is when that one changes."""

    ids: list[int]
    logprobs: list[tuple[float, list[tuple[int, float]]]]
    num_cached: int
    weights_id: str
    fingerprints: frozenset[str]
    call_ids: list[str]  # of the calls that began in them, which were drawn at random

    @classmethod
    def of(cls, update: Update, call_ids: list[str]) -> "Tokens":
        logprobs = [
            (max(each.logprob, _LEAST_LOGPROB), [(i, max(p, _LEAST_LOGPROB)) for i, p in each.top])
            for each in update.logprobs
        ]
        source = update.weights_id, update.fingerprints
        return cls(update.token_ids, logprobs, update.num_cached_tokens, *source, call_ids)

    def update(self) -> Update:
        return Update(
            0,
            self.ids,
            [TokenLogprobs(*each) for each in self.logprobs],
            num_cached_tokens=self.num_cached,
            fingerprints=self.fingerprints,
            weights_id=self.weights_id,
        )


class Commit(msgspec.Struct, omit_defaults=True):
    events: list[str]
    tokens: Tokens | None = None
    is_last: bool = False


def commit_name(number: int) -> str:
    return f"work.commit.{number}"


async def read_commit(
    stored: StoredResponses, record: StoredResponse, number: int
) -> Commit | None:
    packed = await stored.read(record, commit_name(number))
    return None if packed is None else unpack(packed, Commit)


class CommitLog:
    def __init__(self, stored: StoredResponses, record: StoredResponse) -> None:
        self._stored = stored
        self._record = record
        self.commits: list[Commit] = []

    @property
    def is_open(self) -> bool:
        """Whether it can be added to: it has neither ended nor been cleared away."""
        return bool(self.commits) and not self.commits[-1].is_last

    async def catch_up(self) -> None:
        while commit := await read_commit(self._stored, self._record, len(self.commits)):
            self.commits.append(commit)
        if await self._stored.has_ended(self._record):
            self.commits.clear()

    async def append(self, commit: Commit) -> None:
        """Raises `ConflictError` if someone else has written meanwhile."""
        name = commit_name(len(self.commits))
        await self._stored.write(self._record, name, pack(commit), is_bulk=not commit.is_last)
        self.commits.append(commit)

    async def interrupt(self, problem: Problem | None) -> None:
        """Ends it with a failure or, without a problem, as cancelled; unless it has ended."""
        await self.catch_up()
        while self.is_open:
            try:
                events = split_events(interrupted(self._events(), problem))
                await self.append(Commit(events, is_last=True))
            except ConflictError:
                await self.catch_up()

    async def close(self) -> None:
        """Replaces a log that has ended by the response and its events."""
        if not (events := self._events()):
            return await self._stored.tidy(self._record.key)
        documents = await asyncio.to_thread(
            lambda: {"events": pack(events), "output": pack(response_in(events[-1]))}
        )
        return await self._stored.finish(self._record, documents)

    def _events(self) -> list[str]:
        return [event for commit in self.commits for event in commit.events]
