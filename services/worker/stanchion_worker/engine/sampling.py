"""Turns a sequence's part of a step into draws, and the samples back into its tokens."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np

from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.messages import Output
from stanchion_shared.wire.sequences import FinishReason, Sampling, SequenceSpec
from stanchion_shared.wire.speech import SpeechTraits
from stanchion_worker.constraints.masks import Masks, allow_all_but, allowed_among, pack, unpack
from stanchion_worker.engine.batcher import ScheduledChunk
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.engine.thinking_budget import ThinkingLimit
from stanchion_worker.engine.token_limits import TokenLimits, allows_none
from stanchion_worker.engine.transcript_rules import TranscriptRules
from stanchion_worker.plan import Draw, DrawFailure, Sample, TokenMask


class DrawRules:
    def __init__(
        self,
        num_tokens: int,
        vocab_size: int,
        eos_ids: tuple[int, ...],
        max_sequence_tokens: int,
        speech: SpeechTraits | None = None,
    ) -> None:
        self._num_tokens = vocab_size if speech else num_tokens  # a tokenizer may omit timestamps
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._max_sequence_tokens = max_sequence_tokens
        self._mask_without = lru_cache(maxsize=64)(self._make_mask)
        self._transcript = speech and TranscriptRules(speech, vocab_size, eos_ids)

    def limits_of(self, sequence: Sequence, thinking: ThinkingLimit | None) -> TokenLimits:
        spec = sequence.attempt.spec
        return TokenLimits(spec, sequence.token_ids, self._vocab_size, self._eos_ids, thinking)

    def num_left(self, sequence: Sequence) -> int:
        room = self._max_sequence_tokens - len(sequence.token_ids)
        return min(sequence.attempt.spec.max_tokens - sequence.position, room)

    def score_prompt(self, chunk: ScheduledChunk) -> list[Draw]:
        """A draw for each row whose next token is already known."""
        sequence = chunk.sequence
        if sequence.prompt_logprobs is None:
            return []
        sampling = Sampling(num_top_logprobs=sequence.attempt.spec.num_prompt_logprobs)
        following_ids = sequence.token_ids[chunk.end - len(chunk.rows) + 1 : chunk.end + 1]
        return [
            Draw(row, sampling, given_token_id=token_id)
            for row, token_id in zip(chunk.rows, following_ids, strict=False)
        ]

    def draw(self, chunk: ScheduledChunk, masks: Masks | None) -> list[Draw]:
        """A draw for the next token, and one after each token of the draft, as if it were right.

        Where the model may call or answer there are two, which `choose` makes one again.
        """
        sequence, spec = chunk.sequence, chunk.sequence.attempt.spec
        if self.num_left(sequence) <= 0:
            return []
        num_drafted = chunk.end - len(sequence.token_ids)
        counts, draws = sequence.output_counts, []
        for offset, row in enumerate(chunk.rows[-num_drafted - 1 :]):
            position = sequence.position + offset
            if offset and spec.sampling.has_penalties:
                counts = counts + Counter([sequence.draft_ids[offset - 1]])
            if masks is not None:
                mask: TokenMask | None = self._with_stop_tokens(masks.rows[offset], spec, position)
            else:
                mask = self._plain_mask(spec, position)
            first_timestamp_id = None
            if self._transcript and spec.audio and spec.audio.is_transcribed:
                before = sequence.token_ids[len(spec.prompt_ids) :] + sequence.draft_ids[:offset]
                own = self._transcript.mask(before, spec.audio.has_timestamps)
                mask = own if mask is None else mask & own
                if spec.audio.has_timestamps:
                    first_timestamp_id = self._transcript.first_timestamp_id
            if limits := sequence.limits:
                mask = limits.narrow(mask, sequence.draft_ids[:offset])
                if allows_none(mask):
                    if not offset:
                        raise limits.dead_end()
                    break  # it will recur in the next step, if the draft is right so far
            draw = Draw(
                row, spec.sampling, spec.choice, position, mask, sequence.prompt_id_set, counts
            )
            draw.first_timestamp_id = first_timestamp_id
            if masks is not None and (call_choice := masks.call_choices.get(offset)):
                free = _limited(call_choice.free, sequence, offset, otherwise=mask)
                answer = _limited(call_choice.answer, sequence, offset, otherwise=mask)
                draws.append(replace(draw, mask=free))
                independent = msgspec.structs.replace(spec.sampling, seed=~spec.sampling.seed)
                draw = replace(draw, mask=answer, sampling=independent)
            draws.append(draw)
        return draws

    def draw_after(self, sequence: Sequence, draft_ids: list[int]) -> Draw:
        """As `draw` would ask for the token after a draft, but for a grammar and the row."""
        spec, position = sequence.attempt.spec, sequence.position + len(draft_ids)
        counts, mask = sequence.output_counts, self._plain_mask(spec, position)
        if draft_ids and spec.sampling.has_penalties:
            counts = counts + Counter(draft_ids)
        if sequence.limits and not allows_none(narrowed := sequence.limits.narrow(mask, draft_ids)):
            mask = narrowed
        return Draw(0, spec.sampling, spec.choice, position, mask, sequence.prompt_id_set, counts)

    def accept(self, sequence: Sequence, samples: list[Sample], masks: Masks | None) -> Output:
        """Appends samples for as long as they agree with the draft, and one more."""
        spec = sequence.attempt.spec
        position, accepted = sequence.position, []
        finish_reason: FinishReason | None = None if samples else "length"
        for offset, sample in enumerate(samples):
            sequence.append(sample.token_id)
            accepted.append(sample)
            if self._is_stop(sample.token_id, spec, masks.rows[offset] if masks else None):
                finish_reason = "stop"
            elif self.num_left(sequence) <= 0:
                is_complete = (
                    masks is not None and masks.completes and offset == len(masks.rows) - 1
                )
                finish_reason = "stop" if is_complete else "length"
            if finish_reason or sequence.draft_ids[offset : offset + 1] != [sample.token_id]:
                break

        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        return Output(
            *sequence.attempt.id,
            position=position,
            token_ids=[sample.token_id for sample in accepted],
            num_cached_tokens=sequence.num_cached_tokens or 0,
            finish_reason=finish_reason,
            logprobs=[sample.logprobs for sample in accepted if sample.logprobs] or None,
            prompt_logprobs=prompt_logprobs,
        )

    def _is_stop(self, token_id: int, spec: SequenceSpec, allowed: TokenMask | None) -> bool:
        if allowed is None:
            return token_id in spec.stop_token_ids
        return token_id in self._eos_ids or (
            token_id in spec.stop_token_ids and self._may_stop(spec, allowed)
        )

    def _may_stop(self, spec: SequenceSpec, allowed: TokenMask) -> bool:
        """Whether the request's stop tokens count here, which they do not within a call."""
        return spec.has_free_text and allowed_among(allowed, np.array(self._eos_ids, int)).size > 0

    def _with_stop_tokens(self, allowed: TokenMask, spec: SequenceSpec, position: int) -> TokenMask:
        """Puts the request's stop tokens in the place of the model's, which a grammar knows."""
        is_early = position < spec.min_tokens
        is_plain = spec.stop_token_ids == self._eos_ids and not is_early
        if is_plain or not self._may_stop(spec, allowed):
            return allowed
        is_allowed = unpack(allowed, self._vocab_size)
        is_past_a_call = is_allowed.mean() < 0.5  # where going on would mean another one
        is_allowed[list(self._eos_ids)] = is_past_a_call
        is_allowed[list(spec.stop_token_ids)] = is_past_a_call or not is_early
        return pack(is_allowed)

    def _plain_mask(self, spec: SequenceSpec, position: int) -> TokenMask | None:
        return self._mask_without(spec.stop_token_ids if position < spec.min_tokens else ())

    def _make_mask(self, banned_ids: tuple[int, ...]) -> TokenMask | None:
        if not banned_ids and self._num_tokens == self._vocab_size:
            return None
        return allow_all_but(banned_ids, self._num_tokens, self._vocab_size)


def _limited(
    mask: TokenMask, sequence: Sequence, num_drafted: int, *, otherwise: TokenMask | None
) -> TokenMask | None:
    if sequence.limits is None:
        return mask
    narrowed = sequence.limits.narrow(mask, sequence.draft_ids[:num_drafted])
    return otherwise if allows_none(narrowed) else narrowed


def choose(results: list[Sample | DrawFailure], masks: Masks | None) -> list[Sample | DrawFailure]:
    """Of each pair, the free draw if the grammar allows it, and otherwise the answer's.

    Under one mask, a model that is set on prose would call whenever that is a little less unlikely
    than a brace.
    """
    if masks is None or not masks.call_choices:
        return results
    chosen, remaining = [], iter(results)
    for offset, result in enumerate(remaining):
        answer = next(remaining) if offset in masks.call_choices else result
        is_allowed = (
            isinstance(result, Sample)
            and allowed_among(masks.rows[offset], np.array([result.token_id])).size > 0
        )
        chosen.append(result if is_allowed else answer)
    return chosen


def usable(results: list[Sample | DrawFailure], num_required: int) -> list[Sample]:
    """The samples before the first failure, which is an error only among the first few.

    A later one follows a guessed token, and will recur in the next step if the guess was right.
    """
    samples: list[Sample] = []
    for result in results:
        if isinstance(result, Sample):
            samples.append(result)
        elif len(samples) < num_required:
            message = f"No token could be drawn: {result.reason}"
            raise RequestError(Problem(500, "sampling_failed", message))
        else:
            break
    return samples
