"""The description of one model family's way of writing."""

import hashlib
import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """Calls are: an opening, NAME infix ARGUMENTS, the same again after each separator, closing."""

    openings: dict[str, str]  # a trigger that commits the model to a call, and what follows it
    infix: str
    separator: str
    closing: str
    allows_several: bool = True
    id_length: int | None = None  # for a template that accepts no other

    def render(self, calls: list[tuple[str, str]]) -> str:
        """The text of some (name, arguments) pairs."""
        trigger, rest = list(self.openings.items())[-1]
        body = self.separator.join(name + self.infix + arguments for name, arguments in calls)
        return trigger + rest + body + self.closing

    def new_call_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[: self.id_length] if self.id_length else f"call_{digits}"

    def fit_call_id(self, call_id: str) -> str:
        """An id from the history, which another model may have made, as the template wants it."""
        if self.id_length is None or (len(call_id) == self.id_length and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[: self.id_length]


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str  # a template that has this is for a model that thinks
    after: str
    switches: tuple[str, ...] = ()  # the template's variables that turn thinking on or off


THINK_TAGS = ReasoningFormat("<think>", "</think>", "\n\n", ("enable_thinking", "thinking"))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str  # for --tool-call-parser
    signs: tuple[str, ...]  # a template that has all these texts is of this family
    variant_sign: str = ""  # and this tells it from the later dialects of the same name
    calls: CallFormat
    reasoning: ReasoningFormat = THINK_TAGS
    reasoning_names: tuple[str, ...] = ()  # for --reasoning-parser
    # Where a template has no role for it, a call's result is put in a user's turn like this.
    result: str = "<tool_response>\n{}\n</tool_response>"
