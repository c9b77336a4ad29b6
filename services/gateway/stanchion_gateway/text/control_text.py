"""Keeps the control tokens that a template writes apart from text that only looks like them.

A template's own are given secret aliases before it runs, and only aliases become control tokens.
So nothing that it does to a client's text, such as deleting or joining parts, can make one.
"""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

MAX_ALIAS_CHARACTERS = 40
_NEVER = "(?!)"


class ControlText:
    def __init__(self, tokens: Sequence[str]) -> None:
        self._tokens = tokens
        self._numbers = {text: number for number, text in enumerate(tokens)}
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or _NEVER)
        self._alias_prefix = f"<{secrets.token_hex(12)}:"
        self._alias_pattern = re.compile(rf"{self._alias_prefix}(\d+)>")
        # Letters and digits pass unchanged through a template's filters.
        self._placeholder_prefix = f"x{secrets.token_hex(12)}"
        self._placeholder_pattern = re.compile(rf"{self._placeholder_prefix}(\d+)x")

    def __contains__(self, text: str) -> bool:
        return text in self._numbers

    def find(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def alias(self, text: str, only: Collection[str] | None = None) -> str:
        """Marks the control tokens in a template's own text as real."""

        def replace(match: re.Match[str]) -> str:
            is_real = only is None or match[0] in only
            return f"{self._alias_prefix}{self._numbers[match[0]]}>" if is_real else match[0]

        return self._pattern.sub(replace, text)

    def unalias(self, text: str) -> str:
        return self._alias_pattern.sub(self._token, text)

    def shield(self, value: Any) -> Any:
        """A copy of a client's JSON value, with a placeholder for each control token's text."""

        def replace(match: re.Match[str]) -> str:
            return f"{self._placeholder_prefix}{self._numbers[match[0]]}x"

        return map_strings(lambda text: self._pattern.sub(replace, text), value)

    def unshield(self, text: str) -> str:
        return self._placeholder_pattern.sub(self._token, text)

    def _token(self, match: re.Match[str]) -> str:
        return self._tokens[int(match[1])]


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of a JSON value, with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    if isinstance(value, dict):
        return {change(key): map_strings(change, item) for key, item in value.items()}
    return value
