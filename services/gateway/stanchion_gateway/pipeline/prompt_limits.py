"""Holds a prompt to what a model has room for, without tokenizing more than that takes."""

from dataclasses import dataclass

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.text.control_text import MAX_ALIAS_CHARACTERS
from stanchion_shared.errors import RequestError, bad_request

# Tokenizing takes a second and 100 MB for each megabyte.
_ALWAYS_COUNTED_CHARACTERS = 2**20
_LEAST_PART = 4  # neither a cut prompt nor an answer without a limit gets less of the context


@dataclass(frozen=True)
class PromptLimits:
    model: Model
    param: str  # the field that holds the prompt
    truncate_to: int | None = None  # a number of tokens, or -1 for what fits

    def refuse_hopeless(self, num_characters: int, num_messages: int = 0) -> None:
        """For a text that could not fit the context in any tokenization."""
        fewest_tokens = num_messages
        if num_characters > _ALWAYS_COUNTED_CHARACTERS:
            fewest_tokens = max(fewest_tokens, num_characters // self.model.codec.max_token_bytes)
        if not self.truncate_to:
            self.refuse_at_least(fewest_tokens)

    def refuse_at_least(self, num_tokens: int) -> None:
        if num_tokens > self.model.card.context_length:
            raise self._too_long(f"at least {num_tokens}")

    def readable(self, text: str) -> str:
        """The part of a text that is worth tokenizing: all of it, or the end that may be kept."""
        if len(text) <= _ALWAYS_COUNTED_CHARACTERS:
            return text
        tokenizer, context_length = self.model.codec.tokenizer, self.model.card.context_length
        self.refuse_hopeless(len(tokenizer.controls.unalias(text)))
        if self.truncate_to:
            longest_token = max(self.model.codec.max_token_bytes, MAX_ALIAS_CHARACTERS)
            text = text[-2 * context_length * longest_token :]
        length = tokenizer.length_beyond(text, context_length, from_end=True)
        if length is not None and not self.truncate_to:
            raise self._too_long(f"more than {context_length}")
        return text if length is None else text[-length:]

    def fit(self, prompt_ids: list[int], max_tokens: int) -> list[int]:
        card, room = self.model.card, min(max_tokens, 1)
        if self.truncate_to:
            prompt_ids = prompt_ids[-self._num_kept(len(prompt_ids), max_tokens) :]
        if not prompt_ids:
            raise bad_field(self.param, "gave no tokens; send some text")
        if len(prompt_ids) + room > card.context_length:
            raise self._too_long(str(len(prompt_ids)))
        if len(prompt_ids) + room > card.max_sequence_tokens:
            raise bad_request(
                f"{_excess(len(prompt_ids), card.max_sequence_tokens)} The KV cache holds only "
                f"{card.max_sequence_tokens} for prompt and answer together. Shorten the prompt, "
                "or start the worker with a larger --kv-cache-memory.",
                param=self.param,
                code="kv_cache_too_small",
            )
        return prompt_ids

    def leaves_room(self, num_tokens: int, max_tokens: int) -> bool:
        """For the answer, or for as much of a long one as is worth dropping turns for."""
        limit = self.model.card.max_sequence_tokens
        return num_tokens + min(max_tokens, limit // _LEAST_PART) <= limit

    def _num_kept(self, num_tokens: int, max_tokens: int) -> int:
        limit = self.model.card.max_sequence_tokens
        if self.truncate_to and self.truncate_to > 0:
            return self.truncate_to
        least = max(limit // _LEAST_PART, 1)
        if max_tokens < limit:
            return max(limit - max_tokens, least)
        return num_tokens if num_tokens < limit else limit - least

    def _too_long(self, num_tokens: str) -> RequestError:
        limit = self.model.card.context_length
        return bad_request(
            # LiteLLM recognises this error by its first words.
            f"This model's maximum context length is {limit} tokens. {_excess(num_tokens, limit)} "
            "Shorten it, to leave room for an answer.",
            param=self.param,
            code="context_length_exceeded",
        )


def _excess(num_tokens: int | str, limit: int) -> str:
    """In the words by which LangChain and Anthropic's clients know to shorten a conversation."""
    return f"The prompt is too long: {num_tokens} tokens > {limit - 1} maximum."
