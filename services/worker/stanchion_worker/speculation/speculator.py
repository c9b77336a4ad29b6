"""Chooses each sequence's draft: from its own text, or from a model."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from stanchion_worker.speculation.drafter import Drafter, Wish
from stanchion_worker.speculation.prompt_lookup import MAX_MATCH, MIN_MATCH, PromptLookup
from stanchion_worker.speculation.proposer import Drafted
from stanchion_worker.speculation.step_costs import FREE_ROWS

_LONG_LOOKUP = 4  # from here on it is as often right as a model's draft, and costs nothing

Key = TypeVar("Key", bound=Drafted)


@dataclass(frozen=True)
class DraftLimits:
    max_tokens: int = FREE_ROWS - 1
    min_match: int = MIN_MATCH
    max_match: int = MAX_MATCH


@dataclass(frozen=True, slots=True)
class Advance:
    """What a step did for a sequence that goes on."""

    new_ids: list[int]
    num_drafted: int
    num_left: int


class Speculator(Generic[Key]):
    def __init__(
        self, limits: DraftLimits, drafter: Drafter | None, wish_of: Callable[[Key], Wish]
    ) -> None:
        self._limits = limits
        self._drafter = drafter
        self._wish_of = wish_of
        self._lookups: dict[Key, PromptLookup] = defaultdict(
            partial(PromptLookup, limits.min_match, limits.max_match)
        )
        self._by_model: set[Key] = set()  # whose last draft says nothing about their lookup

    def num_free_tokens(self, num_running: int) -> int:
        """How long a draft may be that nobody has weighed against its cost."""
        return min(max(FREE_ROWS // max(num_running, 1) - 1, 0), self._limits.max_tokens)

    def propose(
        self, advances: Mapping[Key, Advance], num_running: int, *, has_prompts: bool
    ) -> dict[Key, list[int]]:
        """A step that has prompts to read is bound by arithmetic, so no model guesses for it."""
        num_free = self.num_free_tokens(num_running)
        drafts = {key: self._look_up(key, advance, num_free) for key, advance in advances.items()}
        self._by_model.difference_update(advances)
        if not (self._drafter and advances) or has_prompts:
            return drafts
        if prices := self._drafter.offer(len(advances)):
            enough = min(_LONG_LOOKUP, self._limits.max_tokens)
            asking = [x for x in drafts if len(drafts[x]) < enough and advances[x].num_left > 1]
            wishes = [self._wish_of(key) for key in asking]
            guessed = self._drafter.draft(prices, wishes, self._limits.max_tokens)
            for key in asking:
                if (draft := guessed.get(key, [])) != drafts[key][: len(draft)]:
                    drafts[key] = draft
                    self._by_model.add(key)
        return drafts

    def forget(self, key: Key) -> None:
        self._lookups.pop(key, None)
        self._by_model.discard(key)
        if self._drafter:
            self._drafter.forget(key)

    def _look_up(self, key: Key, advance: Advance, num_free: int) -> list[int]:
        if not (limit := min(num_free, advance.num_left - 1)):
            return []
        lookup = self._lookups[key]
        if key not in self._by_model:
            lookup.learn(advance.num_drafted, num_right=len(advance.new_ids) - 1)
        return lookup.propose(key.token_ids, limit)
