"""What an answer may be made of. The grammar and the parser are both derived from this."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from stanchion_gateway.dialects.dialect import THINK_TAGS, CallFormat, ReasoningFormat
from stanchion_shared.wire.sequences import GrammarSpec

# "open": the prompt ends inside the thinking. "optional": the model may begin with it.
Thinking = Literal["none", "open", "optional"]


class Constraint(NamedTuple):
    grammar: GrammarSpec
    param: str  # the field to blame if the grammar is refused

    @property
    def is_json(self) -> bool:
        return self.grammar.kind in ("json_schema", "json_object")


class CallableTool(NamedTuple):
    name: str
    schema: dict[str, object]
    is_strict: bool
    param: str  # where the schema stands in the request


class Calls(NamedTuple):
    format: CallFormat
    tools: tuple[CallableTool, ...]
    is_required: bool
    allows_several: bool


@dataclass(frozen=True)
class Layout:
    """Thinking first, if any. Then free text and calls, or else constrained content or calls."""

    thinking: Thinking = "none"
    content: Constraint | None = None
    calls: Calls | None = None
    answer_start: str = ""  # what a continued message already has of the content or the calls
    reasoning: ReasoningFormat = THINK_TAGS

    @property
    def is_json(self) -> bool:
        return self.content is not None and self.content.is_json

    @property
    def has_free_text(self) -> bool:
        return self.content is None and not (self.calls and self.calls.is_required)

    @property
    def openings(self) -> dict[str, str]:
        """The ways that calls may begin: each trigger, with the text that must follow it."""
        if self.calls is None:
            return {}
        openings = list(self.calls.format.openings.items())
        # Only a format's first opening is sure to differ from the start of a JSON answer.
        return dict(openings[:1] if self.content else openings)

    @property
    def call_trigger(self) -> str:
        """What begins a call, if the model has the choice of that and constrained content."""
        return next(iter(self.openings), "") if self.content else ""

    @property
    def false_starts(self) -> list[str]:
        """The parts of that trigger after which content may still begin, longest first.

        A model that writes `<tool_` may not mean a call. These are no part of the content, so
        there are none where they could be, as the start of an array or of a continued message.
        """
        trigger = self.call_trigger
        if self.answer_start or trigger.startswith("["):
            return []
        return [trigger[:length] for length in range(len(trigger) - 1, 0, -1)]


def layout_after(
    prompt: str, continued: str | None, reasoning: ReasoningFormat | None, calls: Calls | None
) -> Layout:
    """Where the model stands at the end of a prompt, perhaps within a `continued` message."""
    start = continued or ""
    start = start if prompt[-1:].isspace() else start.rstrip()  # as the template has it
    if reasoning is None:
        return Layout(calls=calls, answer_start=start)
    thinking: Thinking = "none"
    if prompt.rstrip().endswith(reasoning.start):
        thinking, start = "open", ""
    elif continued is None:
        thinking = "none" if prompt.rstrip().endswith(reasoning.end) else "optional"
    elif reasoning.end in start and not start.lstrip().startswith(("{", "[")):
        start = start.rpartition(reasoning.end)[2].lstrip("\n")
    elif start.lstrip().startswith(reasoning.start):
        thinking, start = "open", ""
    return Layout(thinking, None, calls, start, reasoning)
