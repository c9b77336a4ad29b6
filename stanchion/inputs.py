"""The forms of a prompt, under the names that vLLM uses."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class MultiModalDataDict(TypedDict, total=False):
    image: Any  # a PIL image, an array or a file's bytes; or a list, one for each placeholder


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[MultiModalDataDict]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only handed back, as the output's
    multi_modal_data: NotRequired[MultiModalDataDict]
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
