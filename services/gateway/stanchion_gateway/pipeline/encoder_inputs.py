"""Turns texts, and pairs of texts, into the sequences to pool."""

from collections.abc import Iterator, Sequence

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.encoder_template import Template
from stanchion_gateway.pipeline.model import Model
from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.wire.cards import EncoderTraits
from stanchion_shared.wire.sequences import PoolingSpec, SequenceSpec

# Tokenizing takes 100 MB for each megabyte. An ordinary text has no more for a token of context.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_CHARACTERS_READ = 2**20  # of a text that is mostly blank, and of the texts tokenized together
_TEXTS_AT_A_TIME = 64


class Inputs:
    """The sequences of one request, in the order in which they were added."""

    def __init__(
        self, model: Model, traits: EncoderTraits, truncate_to: int | None, salt: str
    ) -> None:
        """`truncate_to` is a number of tokens, -1 for the context, or None to refuse long input."""
        self._codec, self._tokenizer = model.codec, model.codec.tokenizer
        self._traits = traits
        self._salt = salt if traits.caches else ""
        self._context = context = model.card.max_sequence_tokens
        if truncate_to and truncate_to > context:
            complaint = f"must be at most the context, {context}, got {truncate_to}"
            raise bad_field("truncate_prompt_tokens", complaint)
        self._truncates = bool(truncate_to)
        self._max_characters = _MAX_CHARACTERS_PER_TOKEN * context
        self._size, self._max_size = 0, model.settings.max_body_bytes
        self.limit = truncate_to if truncate_to and truncate_to > 0 else context
        self.specs: list[SequenceSpec] = []
        self.truncated: set[tuple[str, int]] = set()  # by field and index

    def tokenize(self, texts: Sequence[str], param: str, prompt: str = "") -> Iterator[list[int]]:
        """Without special tokens."""
        batch, size = [], 0
        for index, text in enumerate(texts):
            batch.append(self._cased(self._readable(prompt + text, param, index)))
            size += len(batch[-1])
            if len(batch) == _TEXTS_AT_A_TIME or size >= _MAX_CHARACTERS_READ:
                yield from self._tokenizer.encode_bare(batch)
                batch, size = [], 0
        yield from self._tokenizer.encode_bare(batch)

    def heads(
        self, texts: Sequence[str], param: str, max_tokens: int | None = None
    ) -> Iterator[str]:
        """For what takes texts and not their tokens, as a template does."""
        for index, whole in enumerate(texts):
            text = self._readable(whole, param, index)
            yield self._tokenizer.head(text, max_tokens) if max_tokens else text

    def _readable(self, text: str, param: str, index: int) -> str:
        """All of it, or at least a context of its tokens, however much whitespace comes first."""
        if len(text) <= min(self._max_characters, _MAX_CHARACTERS_READ):
            return text
        read = text[: max(self._max_characters, _MAX_CHARACTERS_READ)]
        length = self._tokenizer.length_beyond(read, self._context)
        if not self._truncates and (length or len(text) > self._max_characters):
            raise self._too_long(f"{param}[{index}]", f"{len(text)} characters", param)
        if length is None and len(read) < len(text):
            self.truncated.add((param, index))
        return read[:length]

    def add(self, token_ids: list[int], param: str, index: int, *, is_framed: bool = True) -> None:
        before, after = self._tokenizer.frame if is_framed else ([], [])
        room = self._room(len(token_ids), len(before) + len(after), param, index)
        self._append(before + token_ids[:room] + after, param, index)

    def add_pair(self, first: list[int], second: list[int], param: str, index: int) -> None:
        before, between, after = self._tokenizer.pair_frame
        num_special = len(before) + len(between) + len(after)
        room = self._room(len(first) + len(second), num_special, param, index)
        num_first, num_second = share_room(len(first), len(second), room)
        opening = before + first[:num_first] + between
        self._append(opening + second[:num_second] + after, param, index, len(opening))

    def add_joined(self, texts: list[str], param: str, index: int) -> None:
        """Two texts as one, so a token may lie across the seam."""
        self._spend(sum(map(len, texts)), param)
        texts = list(map(self._cased, texts))
        [token_ids] = self._tokenizer.encode_bare(["".join(texts)])
        room = self._room(len(token_ids), sum(map(len, self._tokenizer.frame)), param, index)
        if len(token_ids) > room:
            first, second = self._tokenizer.encode_bare(texts)
            num_first, num_second = share_room(len(first), len(second), room)
            token_ids = first[:num_first] + second[:num_second]
        self.add(token_ids, param, index)

    def add_rendered(self, template: Template, texts: list[str], param: str, index: int) -> None:
        """Only the texts are cut: the model answers at the end of what the template writes."""
        while len(token_ids := self._rendered_ids(template, texts, param)) > self.limit:
            lengths = [self._tokenizer.count(text) for text in texts]
            room = self._room(sum(lengths), len(token_ids) - sum(lengths), param, index)
            kept = share_room(lengths[0], lengths[1], room) if len(texts) == 2 else (room,)
            texts = list(map(self._tokenizer.head, texts, kept))
        self._append(token_ids, param, index)

    def _rendered_ids(self, template: Template, texts: list[str], param: str) -> list[int]:
        text = template.render(texts)
        if (num_added := len(text) - sum(map(len, texts))) > _MAX_CHARACTERS_READ:
            message = f"The template adds {num_added} characters; shorten the instruction."
            raise bad_request(message, param="instruction", code="context_length_exceeded")
        self._spend(len(text), param)
        return self._tokenizer.encode_aliased(
            self._cased(text), add_special_tokens=template.adds_special_tokens
        )

    def _append(
        self, token_ids: list[int], param: str, index: int, second_start: int | None = None
    ) -> None:
        if not token_ids:
            raise bad_request(f"{param}[{index}] has no tokens; give at least one.", param=param)
        self._codec.check_token_ids(token_ids, param)
        self._spend(len(token_ids), param)
        pooling = PoolingSpec(second_start, self._traits.caches)
        self.specs.append(SequenceSpec(token_ids, 0, cache_salt=self._salt, pooling=pooling))

    def _spend(self, size: int, param: str) -> None:
        """A query is repeated for each document, so a small body can ask for a great deal."""
        self._size += size
        if self._size > self._max_size:
            message = (
                f"With the query or prompt repeated, {param} is too large; send fewer at once."
            )
            raise bad_request(message, param=param, code="limit_exceeded")

    def _cased(self, text: str) -> str:
        return text.lower() if self._traits.lowercases else text

    def _room(self, num_tokens: int, num_special: int, param: str, index: int) -> int:
        room = self.limit - num_special
        if num_tokens <= room:
            return room
        if not self._truncates:
            raise self._too_long(f"{param}[{index}]", f"{num_tokens + num_special} tokens", param)
        if room < 1 and self.limit == self._context:
            message = (
                f"The model's own {num_special} tokens, with any instruction, fill its context."
            )
            raise bad_request(message, param=param, code="context_length_exceeded")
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
