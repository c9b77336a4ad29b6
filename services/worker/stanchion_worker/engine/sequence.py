"""A sequence inside the step loop."""

from collections import Counter
from dataclasses import dataclass, field

from stanchion_shared.prefixes import common_length
from stanchion_shared.wire.hashing import PrefixKey, with_images
from stanchion_shared.wire.messages import Attempt
from stanchion_shared.wire.sequences import SequenceSpec, TokenLogprobs
from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.cache.cross_group import EncoderOutput
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.engine.prompt_images import PromptImages
from stanchion_worker.engine.token_limits import TokenLimits

_FEW_TOKENS = 16


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a count of those computed. There are no phases: a step closes the gap."""

    attempt: Attempt
    prefix_key: PrefixKey
    token_ids: list[int] = field(init=False)
    cache_ids: list[int] = field(init=False)  # the same list, unless there are images to tell apart
    num_prompt_tokens: int = field(init=False)
    num_computed_tokens: int = 0
    num_cached_tokens: int | None = None  # the hit when it was first given blocks
    draft_ids: list[int] = field(default_factory=list)  # guesses for the next step to verify
    is_suspect: bool = False  # runs alone until it yields a token
    has_late_mask: bool = False
    prompt_logprobs: list[TokenLogprobs] | None = None  # while they are being collected
    prompt_id_set: frozenset[int] = frozenset()
    output_counts: Counter[int] = field(default_factory=Counter)
    limits: TokenLimits | None = None
    return_points: ReturnPoints = field(init=False)
    num_turns_to_skip: int = 0  # among the waiting prompts that might pass a long one
    images: PromptImages | None = None
    adapter: LoadedAdapter | None = None
    num_steps_without_slot: int = 0  # as the first of those that wait for one
    adapter_slot: int = 0  # these two while it has blocks
    encoder_output: EncoderOutput | None = None

    def __post_init__(self) -> None:
        spec, output_ids = self.attempt.spec, self.attempt.output_ids
        self.token_ids = spec.prompt_ids + output_ids
        self.cache_ids = with_images(self.token_ids, spec.images)
        self.num_prompt_tokens = len(spec.prompt_ids)
        self.return_points = _foreseen_points(spec)
        self.is_suspect = self.attempt.is_suspect
        if spec.num_prompt_logprobs is not None and not output_ids:
            self.prompt_logprobs = []
        if spec.sampling.repetition_penalty != 1:
            self.prompt_id_set = frozenset(spec.prompt_ids)
        if spec.sampling.has_penalties:
            self.output_counts.update(output_ids)

    @property
    def position(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def sits_out(self) -> bool:
        """It waits for something that the step loop does not compute."""
        if self.images and self.images.ready_until <= self.num_computed_tokens:
            return True
        return self.has_late_mask or bool(self.encoder_output and not self.encoder_output.is_filled)

    @property
    def missing_media(self) -> str | None:
        """The digest of what must be encoded for it next."""
        if self.images and self.images.missing:
            return self.images.missing.digest
        output = self.encoder_output
        return output.key.audio if output and not output.is_filled else None

    @property
    def first_logit_index(self) -> int:
        """The first token whose logits are still needed. A cache hit has to stop there."""
        if self.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1

    def agrees_at(self, index: int, other: "Sequence") -> bool:
        """A quick test, before two long prompts are compared."""
        return self.cache_ids[index : index + 1] == other.cache_ids[index : index + 1]

    def num_reusable(self, other: "Sequence") -> int:
        """How many tokens it could take from the other's prompt, if that has yet to reach them."""
        limit = min(self.first_logit_index, other.num_prompt_tokens)
        if other.num_computed_tokens >= limit or other.prefix_key != self.prefix_key:
            return 0
        num_common = common_length(self.cache_ids, other.cache_ids, limit)
        return num_common if num_common > other.num_computed_tokens else 0

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        if self.cache_ids is not self.token_ids:
            self.cache_ids.append(token_id)
        if self.attempt.spec.sampling.has_penalties:
            self.output_counts[token_id] += 1


def _foreseen_points(spec: SequenceSpec) -> ReturnPoints:
    last, next_turn = len(spec.prompt_ids) - 1, spec.next_turn_start
    if next_turn is None:
        return ReturnPoints({last})
    # A next turn that parts within the prompt has no use for the answer, but a call's result has.
    keeps_end = next_turn > last or spec.grammar is not None
    if 0 < last - next_turn <= _FEW_TOKENS:
        return ReturnPoints({next_turn}, {last}, keeps_end)
    return ReturnPoints({next_turn, last}, keeps_end=keeps_end)
