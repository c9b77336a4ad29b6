"""Turns text into token ids, keeping what a client wrote apart from what a template wrote."""

import re
from collections.abc import Collection
from functools import cached_property

import msgspec
import tokenizers

from stanchion_gateway.text.control_text import ControlText
from stanchion_gateway.text.fill_in import FillIn, find_fill_in
from stanchion_shared.dialects.known import THINK_TAGS

# DeepSeek does not mark its turn tokens as special, so their form counts as well as the mark.
_CONTROL_FORM = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# These cannot forge a turn, and templates look for them in earlier answers.
_THINKING_TAGS = (THINK_TAGS.start, THINK_TAGS.end)
_PIECE_CHARACTERS = 2**15
_SEAM_TOKENS = 256  # more than cutting a text in two can add


class Tokenizer:
    def __init__(self, tokenizer_json: str, image_tokens: Collection[str | int] = ()) -> None:
        """`image_tokens`, as texts or ids, are control tokens even if they are not marked so."""
        self._json = tokenizer_json
        self._tokenizer = _load(tokenizer_json)
        probe = self._tokenizer.encode("a")
        self._start_id: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        controls = [
            token
            for token_id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
            or _CONTROL_FORM.fullmatch(token.content)
            or token.content in image_tokens
            or token_id in image_tokens
            if token.content not in _THINKING_TAGS
        ]
        self.controls = ControlText([token.content for token in controls])
        # Then other text, such as one in capitals or full-width forms, can become one too.
        self._normalizes_controls = self._tokenizer.normalizer is not None and any(
            token.normalized for token in controls
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Control-token text becomes control tokens."""
        return self._with_one_start(
            _encode(self._tokenizer, text, add_special_tokens), add_special_tokens
        )

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """Without the special tokens that `frame` and `pair_frame` give."""
        return [e.ids for e in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def frame(self) -> list[list[int]]:
        """The special tokens before and after a text."""
        return _special_runs(self._tokenizer.encode("a"), num_texts=1)

    @cached_property
    def pair_frame(self) -> list[list[int]]:
        """The special tokens before, between and after two texts."""
        return _special_runs(self._tokenizer.encode("a", "a"), num_texts=2)

    @cached_property
    def fill_in(self) -> FillIn | None:
        added = self._tokenizer.get_added_tokens_decoder()
        return find_fill_in({token.content: token_id for token_id, token in added.items()})

    def length_beyond(self, text: str, num_tokens: int, *, from_end: bool = False) -> int | None:
        """How many of a text's first characters surely make more tokens than that, if any do."""
        for start in range(0, len(text), _PIECE_CHARACTERS):
            end = start + _PIECE_CHARACTERS
            piece = text[-end : -start or None] if from_end else text[start:end]
            token_ids = _encode(self._tokenizer, self.controls.unalias(piece), False)
            num_tokens -= max(len(token_ids) - _SEAM_TOKENS, 0)
            if num_tokens < 0:
                return end
        return None

    def encode_aliased(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Aliases become control tokens, and control-token text stays text.

        A copy of the tokenizer that knows only the aliases encodes it all in one piece, so that no
        seam changes how the neighbouring text is split.
        """
        if not self._may_spell_control(text):
            return self.encode(self.controls.unalias(text), add_special_tokens=add_special_tokens)
        aliased, true_ids = self._alias_tokenizer
        encoding = aliased.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        # What the post-processor adds has its true id already.
        token_ids = [
            token_id if is_added else true_ids.get(token_id, token_id)
            for token_id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        ]
        return self._with_one_start(token_ids, add_special_tokens)

    def count(self, text: str) -> int:
        """Of a client's text, in which no control token is one."""
        return len(self._spans(text))

    def head(self, text: str, num_tokens: int) -> str:
        """The start of such a text, up to the end of that many tokens or a little before."""
        if len(spans := self._spans(text)) <= num_tokens:
            return text
        # Several tokens may share a character, and a span may leave out its token's whitespace.
        end = spans[num_tokens - 1][1] if num_tokens else 0
        return text[: min(end, spans[num_tokens][0], len(text) - 1)]

    def _spans(self, text: str) -> list[tuple[int, int]]:
        tokenizer = self._alias_tokenizer[0] if self._may_spell_control(text) else self._tokenizer
        [encoding] = tokenizer.encode_batch([text], add_special_tokens=False)
        return list(encoding.offsets)

    def _may_spell_control(self, text: str) -> bool:
        return self._normalizes_controls or bool(self.controls.find(text))

    def _with_one_start(self, token_ids: list[int], was_added: bool) -> list[int]:
        """A text that has its own start token gets no second one, which would harm answers."""
        is_doubled = was_added and token_ids[:2] == [self._start_id] * 2
        return token_ids[1:] if is_doubled else token_ids

    @cached_property
    def _alias_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The tokenizer of aliases, and the true id of each token that it numbers anew."""
        definition = msgspec.json.decode(self._json)
        added = definition["added_tokens"]
        for token in added:
            if token["content"] in self.controls:
                token["content"] = self.controls.alias(token["content"])
        aliased = _load(msgspec.json.encode(definition).decode())
        by_content = {token.content: i for i, token in aliased.get_added_tokens_decoder().items()}
        return aliased, {by_content[token["content"]]: token["id"] for token in added}


def _load(tokenizer_json: str) -> tokenizers.Tokenizer:
    tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL. A batch of one stays on this thread.
    encoding = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
    token_ids: list[int] = encoding.ids
    return token_ids


def _special_runs(encoding: tokenizers.Encoding, num_texts: int) -> list[list[int]]:
    runs: list[list[int]] = [[] for _ in range(num_texts + 1)]
    num_begun = 0
    for token_id, text_number in zip(encoding.ids, encoding.sequence_ids, strict=True):
        if text_number is None:
            runs[num_begun].append(token_id)
        else:
            num_begun = text_number + 1
    return runs
