"""Turns text into token ids, keeping what a client wrote apart from what a template wrote."""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
import tokenizers

# DeepSeek does not mark its turn tokens as special, so the spelling counts as well as the mark.
_CONTROL_SPELLING = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# These cannot forge a turn, and templates look for them in earlier answers.
_THINKING_TAGS = ("<think>", "</think>")
_NEVER = "(?!)"


class Tokenizer:
    """Control-token text in a chat's values is kept as text in three moves.

    `shield` swaps it for a placeholder before the template runs. `encode_shielded` then respells
    the control tokens that remain, which are the template's own, with secret aliases, and puts the
    client's text back. Last, a twin of the tokenizer that knows only the aliases encodes it all in
    one piece, so that no seam changes how the neighbouring text is split.
    """

    def __init__(self, tokenizer_json: str) -> None:
        self._json = tokenizer_json
        self._tokenizer = _load(tokenizer_json)
        probe = self._tokenizer.encode("a")
        self._start_id: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        self._controls = [
            token.content
            for token in self._tokenizer.get_added_tokens_decoder().values()
            if (token.special or _CONTROL_SPELLING.fullmatch(token.content))
            and token.content not in _THINKING_TAGS
        ]
        self._numbers = {text: number for number, text in enumerate(self._controls)}
        self._control_pattern = _any_of(self._controls)
        # Letters and digits pass unchanged through a template's filters.
        self._placeholder_prefix = f"x{secrets.token_hex(12)}"
        self._placeholder_pattern = re.compile(rf"{self._placeholder_prefix}(\d+)x")
        self._alias_prefix = secrets.token_hex(12)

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

    def shield(self, value: Any) -> Any:
        """A copy of a JSON value that is safe to hand to a template."""
        if isinstance(value, str):
            return self._control_pattern.sub(self._placeholder, value)
        if isinstance(value, list):
            return [self.shield(item) for item in value]
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return value

    def unshield(self, text: str) -> str:
        return self._placeholder_pattern.sub(lambda match: self._controls[int(match[1])], text)

    def encode_shielded(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Encodes what a template made of shielded values."""
        if self._placeholder_prefix not in text:
            return self.encode(text, add_special_tokens=add_special_tokens)
        text = self.unshield(self._control_pattern.sub(lambda match: self._alias(match[0]), text))
        twin, true_ids = self._twin
        encoding = twin.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        # What the post-processor adds has its true id already.
        token_ids = [
            token_id if is_added else true_ids.get(token_id, token_id)
            for token_id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        ]
        return self._with_one_start(token_ids, add_special_tokens)

    def _with_one_start(self, token_ids: list[int], was_added: bool) -> list[int]:
        """A text that spells its own start token gets no second one, which would harm answers."""
        is_doubled = was_added and token_ids[:2] == [self._start_id] * 2
        return token_ids[1:] if is_doubled else token_ids

    def _placeholder(self, match: re.Match[str]) -> str:
        return f"{self._placeholder_prefix}{self._numbers[match[0]]}x"

    def _alias(self, control: str) -> str:
        return f"<{self._alias_prefix}:{self._numbers[control]}>"

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The tokenizer of aliases, and the true id of each token that it numbers anew."""
        definition = msgspec.json.decode(self._json)
        added = definition["added_tokens"]
        for token in added:
            if token["content"] in self._numbers:
                token["content"] = self._alias(token["content"])
        twin = _load(msgspec.json.encode(definition).decode())
        by_content = {token.content: i for i, token in twin.get_added_tokens_decoder().items()}
        return twin, {by_content[token["content"]]: token["id"] for token in added}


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


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _NEVER)
