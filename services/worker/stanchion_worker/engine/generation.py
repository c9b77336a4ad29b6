"""A generator's part of a step: masks before it, and draws and drafts after it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.vocabulary.token_bytes import count_tokens
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import AttemptId
from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.constraints.constraint import MASK_GRACE_S, Constraint
from stanchion_worker.constraints.library import GrammarLibrary
from stanchion_worker.constraints.masks import Masks
from stanchion_worker.engine.adapter_library import AdapterLibrary
from stanchion_worker.engine.batcher import ScheduledChunk, Step
from stanchion_worker.engine.commands import Report
from stanchion_worker.engine.media_queue import MediaQueue
from stanchion_worker.engine.paged_engine import Commits, PagedEngine
from stanchion_worker.engine.prompt_images import PromptImages
from stanchion_worker.engine.sampling import DrawRules, choose, usable
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.engine.thinking_budget import Spellings, ThinkingLimit
from stanchion_worker.plan import Draw, DrawFailure, Sample
from stanchion_worker.runner import Runner
from stanchion_worker.speculation.drafter import Drafter, Wish
from stanchion_worker.speculation.proposer import Progress, Proposer
from stanchion_worker.speculation.speculator import Advance, DraftLimits, Speculator

_DRAFT_WAIT_S = 0.002  # for a grammar's draft, which is needed before the step is planned


@dataclass(slots=True)
class _Asked:
    """The draws of one sequence in one step."""

    chunk: ScheduledChunk
    scores: list[Draw]
    draws: list[Draw] | None = None  # None: the prompt is unfinished, or the mask is late
    masks: Masks | None = None


class Engine(PagedEngine):
    def __init__(
        self,
        runner: Runner,
        card: Card,
        assets: ModelAssets,
        grammars: GrammarLibrary,
        *,
        caches: bool = True,
        speculates: bool = True,
        proposer: Proposer | None = None,
        draft_limits: DraftLimits | None = None,
        adapters: AdapterLibrary | None = None,
        media: MediaQueue | None = None,
        on_suspect: Callable[[AttemptId | None], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(runner, card, caches, on_suspect, clock)
        self._assets = assets
        self._grammars = grammars
        self._speculates = speculates and runner.traits.takes_drafts
        num_tokens = count_tokens(assets)
        self._rules = DrawRules(
            num_tokens,
            assets.vocab_size,
            assets.eos_token_ids,
            card.max_sequence_tokens,
            card.speech,
        )
        self._arriving: dict[Sequence, None] = {}  # their matchers are not ready yet
        self._awaiting_spellings: dict[Sequence, None] = {}  # for their thinking budgets
        self._adapters = adapters
        self._awaiting_adapters: dict[Sequence, Future[LoadedAdapter]] = {}
        self._media = media
        self._step_s = 0.0  # of the last step, until an encoder has had its share of it
        self._constraints: dict[Sequence, Constraint] = {}
        self._drafter = Drafter(proposer, num_tokens, clock) if proposer else None
        self._speculator = Speculator(draft_limits or DraftLimits(), self._drafter, self._wish_of)
        self._advances: dict[Sequence, Advance] = {}  # they have yet to look ahead
        self._ended: list[Sequence] = []  # a proposer sees their last step before it forgets them

    def step(self) -> bool:
        if self._awaiting_spellings and self._spellings.done():
            awaiting, self._awaiting_spellings = self._awaiting_spellings, {}
            for sequence in awaiting:
                self._add(sequence)
        if self._awaiting_adapters:
            self._collect_adapters()
        if self._media and self._encode(self._media):
            return True
        # A model takes time to guess, so it begins only once the last tokens have been reported.
        is_guessed = self._look_ahead()
        self._collect_masks(MASK_GRACE_S if is_guessed else _DRAFT_WAIT_S * bool(self._max_draft()))
        has_computed = super().step()
        if self._drafter is None:
            self._look_ahead()
        if media := self._media:  # the step may have found that more is needed
            has_computed |= media.recall() | bool(media.plan(self._occupancy))
        return has_computed

    def take_report(self) -> Report:
        report = super().take_report()
        if self._adapters:
            report.adapters = self._adapters.digests
        # These cannot be computed yet, and must not make an idle worker look full.
        for sequence in (*self._awaiting_adapters, *self._occupancy.held_back()):
            report.prefilling[sequence.attempt.sequence_id] = 0
        for sequence in self._arriving:
            if not self._constraints[sequence].has_grammar:
                report.prefilling[sequence.attempt.sequence_id] = 0
        return report

    @cached_property
    def _spellings(self) -> Future[Spellings]:
        """Read on first use, and off the step thread."""
        spellings = self._grammars.threads.submit(Spellings, self._assets)
        spellings.add_done_callback(lambda _: self._grammars.wake())
        return spellings

    def _prepare(self, sequence: Sequence) -> None:
        spec, card = sequence.attempt.spec, self._card
        if card.speech and not spec.audio:  # from a gateway that knows of no such models
            raise bad_request(f"The model {card.model} only transcribes", code="unsupported_task")
        if spec.images and card.images:
            sequence.images = PromptImages(spec, card.images, card.max_step_tokens)
        if self._media and (spec.images or spec.audio):
            self._media.add(sequence)

    def _add(self, sequence: Sequence) -> None:
        spec = sequence.attempt.spec
        if spec.adapter and self._adapters and not sequence.adapter:
            self._awaiting_adapters[sequence] = self._adapters.get(spec.adapter)
            return
        if (budget := spec.thinking_budget) and not self._spellings.done():
            self._awaiting_spellings[sequence] = None
            return
        if spec.has_token_limits:
            thinking = ThinkingLimit(budget, self._spellings.result()) if budget else None
            sequence.limits = self._rules.limits_of(sequence, thinking)
        if (grammar := spec.grammar) is None:
            super()._add(sequence)
        else:
            self._constraints[sequence] = Constraint(self._grammars, sequence.attempt, grammar)
            self._arriving[sequence] = None

    def _remove(self, sequence: Sequence) -> None:
        if sequence in self._arriving:
            del self._arriving[sequence]
        elif sequence in self._awaiting_adapters:
            del self._awaiting_adapters[sequence]
        elif sequence in self._awaiting_spellings:
            del self._awaiting_spellings[sequence]
        else:
            super()._remove(sequence)
        if self._media:
            self._media.remove(sequence)
        self._constraints.pop(sequence, None)
        self._advances.pop(sequence, None)
        self._ended.append(sequence)

    def _note_requeued(self, sequence: Sequence) -> None:
        if self._drafter:
            self._drafter.forget(sequence)
        if self._media and sequence.attempt.spec.audio:
            self._media.interrupt(sequence)

    def _collect_adapters(self) -> None:
        for sequence, future in list(self._awaiting_adapters.items()):
            if future.done():
                with self._failing_alone(sequence):
                    sequence.adapter = future.result()
                if self._awaiting_adapters.pop(sequence, None):
                    self._add(sequence)

    def _encode(self, media: MediaQueue) -> bool:
        """Gives the encoder its turn. True if a suspect waits for it, and nothing else may run."""
        is_alone = False
        if sequence := media.plan(self._occupancy):
            self._announce(sequence)
            others = self._occupancy.interactive.running
            has_streams = any(x.num_pending_tokens == 1 and not x.sits_out for x in others)
            is_alone = sequence.is_suspect and not sequence.attempt.is_background
            media.take_turn(self._step_s if has_streams and not is_alone else None)
        self._step_s = 0.0
        while media.failures:
            failed, error = media.failures.pop()
            if self._sequences.get(failed.attempt.id) is failed:
                self._fail(failed, error)
        return is_alone and sequence is not None and sequence.sits_out

    def _note_step(self, step: Step, committed: set[Sequence], duration_s: float) -> None:
        self._step_s = duration_s
        if self._drafter:
            plan = step.plan
            pairs = list(zip((x.sequence for x in step.scheduled), plan.chunks, strict=True))
            progress = [
                Progress(x, x.num_computed_tokens - chunk.start) if x in committed else None
                for x, chunk in pairs
            ]
            only_decodes = len(plan.logit_rows) == len(plan.token_ids) and all(
                chunk.start >= x.num_prompt_tokens for x, chunk in pairs
            )
            self._drafter.observe(plan, progress, duration_s, only_decodes=only_decodes)
        self._forget_ended()

    def _read(self, step: Step) -> Commits:
        asked = self._ask(step)
        draws = [draw for each in asked for draw in (*each.scores, *(each.draws or ()))]
        results = iter(self._runner.sample(draws) if draws else [])
        commits: Commits = {}
        for each in asked:
            scores = [next(results) for _ in each.scores]
            samples = [next(results) for _ in each.draws or ()]
            commits[each.chunk.sequence] = partial(self._commit, each, scores, samples)
        return commits

    def _collect_masks(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for sequence, constraint in list(self._constraints.items()):
            with self._failing_alone(sequence):
                is_awaited = not (constraint.is_slow or sequence in self._arriving)
                masks = constraint.poll(deadline - time.monotonic() if is_awaited else 0.0)
                sequence.has_late_mask = masks is None and constraint.is_slow
                sequence.draft_ids = masks.draft_ids if masks else []
                if masks and sequence in self._arriving and not self._would_overtake(sequence):
                    del self._arriving[sequence]
                    self._occupancy.add(sequence)

    def _would_overtake(self, sequence: Sequence) -> bool:
        """First masks are ready in any order, but bulk work is sorted to suit the cache."""
        grammar = sequence.attempt.spec.grammar
        earlier = takewhile(lambda other: other is not sequence, self._arriving)
        return sequence.attempt.is_background and any(
            other.attempt.is_background and other.attempt.spec.grammar == grammar
            for other in earlier
        )

    def _ask(self, step: Step) -> list[_Asked]:
        deadline = time.monotonic() + MASK_GRACE_S
        asked = []
        for chunk in step.scheduled:
            sequence = chunk.sequence
            each = _Asked(chunk, self._rules.score_prompt(chunk))
            if chunk.end < len(sequence.token_ids):
                asked.append(each)
            elif (constraint := self._constraints.get(sequence)) is None:
                try:
                    each.draws = self._rules.draw(chunk, None)
                except RequestError as error:
                    self._fail(sequence, error)
                else:
                    asked.append(each)
            else:
                with self._failing_alone(sequence):
                    each.masks = constraint.poll(deadline - time.monotonic())
                    if each.masks is None:
                        constraint.is_slow = True
                    else:
                        each.draws = self._rules.draw(chunk, each.masks)
                    asked.append(each)
        return asked

    def _commit(
        self, asked: _Asked, scores: list[Sample | DrawFailure], results: list[Sample | DrawFailure]
    ) -> None:
        sequence = asked.chunk.sequence
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += [
                s.logprobs for s in usable(scores, len(scores)) if s.logprobs
            ]
        if asked.draws is None:
            # After a late mask the last token is computed again, since its logits are gone.
            self._occupancy.advance(sequence, min(asked.chunk.end, len(sequence.token_ids) - 1))
            return

        num_drafted = asked.chunk.end - len(sequence.token_ids)
        samples = usable(choose(results, asked.masks), 1)
        output = self._rules.accept(sequence, samples, asked.masks)
        self._report.outputs.append(output)
        self._report.num_drafted_tokens += num_drafted
        self._report.num_accepted_tokens += max(len(output.token_ids) - 1, 0)
        self._occupancy.advance(sequence, len(sequence.token_ids) - bool(output.token_ids))
        sequence.is_suspect = False
        if output.finish_reason:
            self.drop(sequence.attempt.id)
        else:
            sequence.draft_ids = []
            num_left = self._rules.num_left(sequence)
            self._advances[sequence] = Advance(output.token_ids, num_drafted, num_left)

    def _look_ahead(self) -> bool:
        """Makes the next drafts, and starts on the masks. Says whether a model may have guessed."""
        self._forget_ended()
        advances, self._advances = self._advances, {}
        drafts, running = {}, self._occupancy.running
        if advances and self._speculates:
            has_prompts = any(x.num_pending_tokens > 1 and not x.sits_out for x in running)
            drafts = self._speculator.propose(advances, len(running), has_prompts=has_prompts)
        for sequence, advance in advances.items():
            sequence.draft_ids = draft_ids = drafts.get(sequence, [])
            if constraint := self._constraints.get(sequence):
                limit = max(min(self._max_draft(), advance.num_left - 1), len(draft_ids))
                limit = 0 if constraint.is_slow else limit
                with self._failing_alone(sequence):
                    constraint.prepare(advance.new_ids, draft_ids, limit)
        return self._drafter is not None and any(drafts.values())

    def _wish_of(self, sequence: Sequence) -> Wish:
        return Wish(
            sequence,
            self._rules.num_left(sequence),
            sequence.attempt.spec.stop_token_ids,
            partial(self._rules.draw_after, sequence),
            partial(self._occupancy.grow, sequence),
        )

    def _forget_ended(self) -> None:
        while self._ended:
            self._speculator.forget(self._ended.pop())

    def _max_draft(self) -> int:
        num_running = len(self._occupancy.running)
        return self._speculator.num_free_tokens(num_running) if self._speculates else 0

    @contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(sequence, error)
