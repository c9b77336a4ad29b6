"""The description of one model's way of writing."""

import enum
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from stanchion_shared.dialects.notation import JSON, Members, Notation

# Texts that mean the same. We write the first, and a model may write any.
Spellings = tuple[str, ...]


class Slot(enum.IntEnum):
    """A part of a call that differs from one call to the next."""

    NAME = enum.auto()
    ARGUMENTS = enum.auto()
    ID = enum.auto()
    INDEX = enum.auto()


class Call(NamedTuple):
    name: str
    arguments: str  # JSON
    id: str = "call00001"


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are an opening, each call's parts with a separator between calls, and a closing."""

    openings: Spellings  # at the start of the answer
    after_text: Spellings = ()  # the opening after content, where the template shows one
    parts: tuple[Slot | Spellings, ...]  # from the first slot to the last
    separator: str | None  # None: a turn has one call
    closings: Spellings
    notation: Notation = JSON
    id_length: int | None = None  # for a template that accepts no other
    id_pattern: str = ""  # for a template that writes the id alone, which must hold the name

    @property
    def allows_several(self) -> bool:
        return self.separator is not None

    def render(self, calls: Sequence[tuple[str, ...]]) -> str:
        """The text of some calls, each given as the fields of a `Call`."""
        written = ("".join(self._write(Call(*call), index)) for index, call in enumerate(calls))
        opening, closing = self.openings[0].lstrip(), self.closings[0].rstrip()
        separator = f"{closing}\n{opening}" if self.separator is None else self.separator
        return opening + separator.join(written) + closing

    def _write(self, call: Call, index: int) -> Iterator[str]:
        values = {
            Slot.NAME: call.name,
            Slot.ARGUMENTS: self._write_arguments(call.arguments),
            Slot.ID: call.id,
            Slot.INDEX: str(index),
        }
        return (values[part] if isinstance(part, Slot) else part[0] for part in self.parts)

    def _write_arguments(self, text: str) -> str:
        if self.notation == JSON:
            return text
        try:
            arguments = json.loads(text)
            return self.notation.write(arguments if isinstance(arguments, dict) else {})
        except (ValueError, RecursionError):  # a call that was cut short
            return self.notation.write({})

    def after_name(self) -> Spellings:
        """How the text that follows a call's name may begin."""
        following = self.parts[self.parts.index(Slot.NAME) + 1 :]
        if following and not isinstance(following[0], Slot):
            return following[0]
        if following[:1] != (Slot.ARGUMENTS,):
            return ("",)
        notation = self.notation
        return (notation.first, notation.empty) if isinstance(notation, Members) else ("{",)

    def marked(self, mark: Callable[[str], str]) -> "CallFormat":
        """A copy with `mark` applied to each of its own texts."""
        return msgspec.convert(_map_texts(mark, msgspec.to_builtins(self)), CallFormat)

    def new_call_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[: self.id_length] if self.id_length else f"call_{digits}"

    def fit_call_id(self, call_id: str, name: str, index: int) -> str:
        """An id from the history, which another model may have made, as the template wants it."""
        if self.id_pattern:
            return self.id_pattern.format(name=name, index=index)
        if self.id_length is None or (len(call_id) == self.id_length and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[: self.id_length]


class ReasoningFormat(msgspec.Struct, frozen=True):
    start: str
    end: str
    after: str = ""  # between the end and the answer
    before: str = ""  # whitespace that may come before the start
    padding: str = "\n"  # just within both markers
    holds_calls: bool = False  # the model may call before the end, which it then leaves out


class ContentFormat(msgspec.Struct, frozen=True):
    """What stands around an answer's text, for a model that has a channel or tags for it."""

    starts: Spellings = ()
    end: str = ""  # which the model may leave out


class TemplateTraits(msgspec.Struct, frozen=True):
    """What a template can be given. The rest has to be written into the messages' text."""

    needs_parts: bool = False  # it writes no content that is a string
    has_system_role: bool = True
    takes_later_system: bool = True  # a system message that is not the first of the chat
    keeps_system_in_place: bool = True  # and does not move such a one to the head
    keeps_system_at_results: bool = True  # in a chat that ends with a tool's result
    lists_tools: bool = False
    needs_tools: bool = False  # it fails without any
    wants_functions: bool = False  # it reads the tools as text, from a variable of that name
    needs_descriptions: bool = False  # it fails on a tool that has only a name
    renders_calls: bool = False
    renders_results: bool = False
    takes_result_parts: bool = False  # a result's content as a list, such as one with an image
    wants_text_arguments: bool = False
    takes_text_arguments: bool = True  # at least, as for a call that was cut short
    keeps_text_arguments: bool = False  # it writes text just where it would write their JSON
    no_content: str | None = ""  # what a message has as content when it only calls
    takes_text_with_calls: bool = True
    takes_text_with_both: bool = True  # with calls and thinking
    # Where a message's thinking goes: a field's name, "parts" of the content, or "content" itself.
    reasoning_place: str | None = None


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    calls: CallFormat
    origin: str  # of `calls`, in words
    problem: str = ""  # why the template's own calls are not used, though it writes some
    reasoning: ReasoningFormat | None = None
    content: ContentFormat = ContentFormat()
    traits: TemplateTraits = TemplateTraits()


def texts_of(*formats: object) -> list[str]:
    """All the text in some of the formats above."""
    texts: list[str] = []
    _map_texts(texts.append, msgspec.to_builtins(formats))
    return texts


def _map_texts(change: Callable[[str], object], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
