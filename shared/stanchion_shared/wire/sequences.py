"""What a sequence asks for and what it yields."""

from typing import Literal

import msgspec

from stanchion_shared.wire.adapters import ADAPTERS, Adapter
from stanchion_shared.wire.images import IMAGES, ImageSpan
from stanchion_shared.wire.speech import SPEECH, Audio

FinishReason = Literal["stop", "length"]
GrammarKind = Literal["json_schema", "json_object", "regex", "choice", "ebnf", "structural_tag"]

LARK_KEYWORD = "x-lark"  # in a string's schema: a Lark grammar that the string must match

POOLING = "pooling"  # the feature of workers that honour `SequenceSpec.pooling`
ANSWER_START = "answer_start"  # and of those that honour `SequenceSpec.answer_start`
TOKEN_LIMITS = "token_limits"  # and its `allowed_token_ids`, `bad_words` and `thinking_budget`


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a token is drawn from a row of logits. The defaults change nothing."""

    seed: int = 0  # a signed 64-bit integer
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    num_top_logprobs: int | None = None  # None: no logprobs; 0: the chosen token's alone

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class GrammarSpec(msgspec.Struct, frozen=True):
    """A constraint as the client gave it.

    `source` is the text of a regex or EBNF grammar, JSON for a schema, a list of choices or one
    of xgrammar's structural tags, and empty for `json_object`.
    """

    kind: GrammarKind
    source: str = ""


class PoolingSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Asks an encoder for the prompt's vector."""

    second_start: int | None = None  # in a pair of texts, the position at which the second begins
    is_cached: bool = False  # the model keeps prefixes, so it matters where this is placed


class ThinkingBudget(msgspec.Struct, frozen=True):
    """After `num_tokens` of thinking, the marker that ends it is forced."""

    num_tokens: int
    start: str  # how an answer that thinks begins; empty if the prompt ends inside the thinking
    end_ids: tuple[int, ...]
    # What the model was trained to write around that marker. Without it, it may lose its way.
    padding_id: int | None = None
    after_ids: tuple[int, ...] = ()
    call_triggers: tuple[str, ...] = ()  # those that end the thinking without its marker


class SequenceSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """One choice of one prompt. Every attempt at it carries the same spec."""

    prompt_ids: list[int]
    max_tokens: int  # 0 computes the prompt and stops
    sampling: Sampling = Sampling()
    choice: int = 0  # with the seed and the position, this decides each random draw
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # all of them, the model's own included
    grammar: GrammarSpec | None = None
    answer_start: str = ""  # the part of the grammar's text that the prompt already ends with
    # The grammar only guards calls within free text, so `min_tokens` and the stop tokens apply.
    has_free_text: bool = False
    # How a call begins, if the grammar offers calls or a constrained answer. A model that would
    # write anything else there is made to answer, never to call.
    call_trigger: str = ""
    num_prompt_logprobs: int | None = None  # as `Sampling.num_top_logprobs`, for the prompt
    cache_salt: str = ""  # sequences share cached prefixes only if their salts are equal
    # How much of the prompt the chat's next turn will begin with. Templates drop earlier thinking,
    # so the two may part before the prompt's end.
    next_turn_start: int | None = None
    pooling: PoolingSpec | None = None
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer must not hold
    thinking_budget: ThinkingBudget | None = None
    adapter: Adapter | None = None
    images: tuple[ImageSpan, ...] = ()  # in the prompt's order
    audio: Audio | None = None

    def only_prompt(self) -> "SequenceSpec":
        """Leaves the same prefix in the cache, and generates nothing."""
        return SequenceSpec(
            self.prompt_ids,
            max_tokens=0,
            cache_salt=self.cache_salt,
            next_turn_start=self.next_turn_start,
            adapter=self.adapter,
            images=self.images,
            audio=self.audio,
        )

    @property
    def has_token_limits(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words or self.thinking_budget)

    @property
    def features(self) -> frozenset[str]:
        """What a worker must list to be given this sequence."""
        needed = {
            POOLING: self.pooling is not None,
            ANSWER_START: bool(self.answer_start),
            TOKEN_LIMITS: self.has_token_limits,
            ADAPTERS: self.adapter is not None,
            IMAGES: bool(self.images),
            SPEECH: self.audio is not None,
        }
        return frozenset(feature for feature, is_needed in needed.items() if is_needed)


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own distribution at one position, before any penalty, bias or mask."""

    logprob: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first
    rank: int | None = None  # from 1, of a token that was given and not drawn
