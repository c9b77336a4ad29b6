"""Turns texts, and pairs of texts, into an encoder's sequences. Call it off the event loop."""

from collections.abc import Iterator, Sequence

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.model import Model
from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.wire.sequences import PoolingSpec, SequenceSpec

# Tokenizing takes 100 MB for each megabyte. An ordinary text has no more for a token of context.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_CHARACTERS_READ = 2**20  # of a text that is mostly blank
_TEXTS_AT_A_TIME = 64


class Inputs:
    """The sequences of one request, in the order in which they were added."""

    def __init__(self, model: Model, truncate_to: int | None) -> None:
        """`truncate_to` is a number of tokens, -1 for the context, or None to refuse long input."""
        self._card = card = model.card
        self._codec = model.codec
        if truncate_to and truncate_to > card.context_length:
            complaint = f"must be at most the context, {card.context_length}, got {truncate_to}"
            raise bad_field("truncate_prompt_tokens", complaint)
        self._truncates = bool(truncate_to)
        self.limit = truncate_to if truncate_to and truncate_to > 0 else card.context_length
        self.specs: list[SequenceSpec] = []
        self.truncated: set[tuple[str, int]] = set()  # by field and index

    def tokenize(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        """Without special tokens."""
        most = _MAX_CHARACTERS_PER_TOKEN * self._card.context_length
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            batch = texts[start : start + _TEXTS_AT_A_TIME]
            ordinary = iter(self._encode([text for text in batch if len(text) <= most]))
            for index, text in enumerate(batch, start):
                yield (
                    next(ordinary) if len(text) <= most else self._first_tokens(text, param, index)
                )

    def _first_tokens(self, text: str, param: str, index: int) -> list[int]:
        """At least a context of them, however much whitespace comes first."""
        if not self._truncates:
            raise self._too_long(f"{param}[{index}]", f"{len(text)} characters", param)
        read = text[:_MAX_CHARACTERS_READ]
        length = self._codec.tokenizer.length_beyond(read, self._card.context_length)
        if length is None and len(read) < len(text):
            self.truncated.add((param, index))
        return self._encode([read[:length]])[0]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        lowercases = self._card.encoder and self._card.encoder.lowercases
        return self._codec.tokenizer.encode_bare([t.lower() if lowercases else t for t in texts])

    def add(self, token_ids: list[int], param: str, index: int, *, is_framed: bool = True) -> None:
        before, after = self._codec.tokenizer.frame if is_framed else ([], [])
        room = self._room(len(token_ids), len(before) + len(after), param, index)
        if not (prompt_ids := before + token_ids[:room] + after):
            raise bad_request(f"{param}[{index}] has no tokens; give at least one.", param=param)
        self.specs.append(SequenceSpec(prompt_ids, 0, pooling=PoolingSpec()))

    def add_pair(self, first: list[int], second: list[int], param: str, index: int) -> None:
        before, between, after = self._codec.tokenizer.pair_frame
        num_special = len(before) + len(between) + len(after)
        room = self._room(len(first) + len(second), num_special, param, index)
        num_first, num_second = share_room(len(first), len(second), room)
        opening = before + first[:num_first] + between
        prompt_ids = opening + second[:num_second] + after
        self.specs.append(SequenceSpec(prompt_ids, 0, pooling=PoolingSpec(len(opening))))

    def _room(self, num_tokens: int, num_special: int, param: str, index: int) -> int:
        room = self.limit - num_special
        if num_tokens <= room:
            return room
        if not self._truncates:
            raise self._too_long(f"{param}[{index}]", f"{num_tokens + num_special} tokens", param)
        if room < 1:
            complaint = f"must exceed the model's {num_special} special tokens, got {self.limit}"
            raise bad_field("truncate_prompt_tokens", complaint)
        self.truncated.add((param, index))
        return room

    def _too_long(self, subject: str, size: str, param: str) -> RequestError:
        return bad_request(
            f"This model's maximum context length is {self.limit} tokens. {subject} is too long: "
            f"it makes {size}. Shorten it, or set truncate_prompt_tokens to -1.",
            param=param,
            code="context_length_exceeded",
        )


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of each text is kept, as by transformers' `longest_first`."""
    if first > second:
        return share_room(second, first, room)[::-1]
    kept = min(first, room // 2)
    return kept, min(second, room - kept)
