"""Renders made-up chats, to see what a template does with each part of one.

Every value in them is a word that no template has, so it can be found again in the result.
"""

import json
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from msgspec.structs import replace

from stanchion_shared.dialects.chat_template import ChatTemplate, TemplateRefusal
from stanchion_shared.dialects.description import TemplateTraits

Plain = dict[str, Any]

QUESTION, CONTENT, THOUGHT, RESULT, SYSTEM = "zqask", "zqsay", "zqmuse", "zqresult", "zqsystem"
NAMES = ("zqfirst", "zqsecond")
IDS = ("zqidone01", "zqidtwo02")
KEYS = tuple(f"zqkey{letter}" for letter in "abcdefg")  # sorted, since some templates sort them
TEXT, NUMBER = "zqtext", 73519

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that templates have for it
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_MAX_STEPS = 20_000
_MAX_CHARACTERS = 100_000
_USER = {"role": "user", "content": QUESTION}
_SYSTEM = {"role": "system", "content": SYSTEM}
_LATER_SYSTEM = {"role": "system", "content": "zqlater"}


class Probe(NamedTuple):
    name: str
    arguments: Plain
    id: str


def probe(arguments: Plain, number: int = 0) -> Probe:
    return Probe(NAMES[number], arguments, IDS[number])


ONE_CALL = (probe({KEYS[0]: TEXT}),)


def tool_variables(tools: list[Plain] | None, traits: TemplateTraits) -> Plain:
    tools = tools or ([] if traits.needs_tools else None)
    if not traits.wants_functions:
        return {"tools": tools}
    functions = json.dumps([tool["function"] for tool in tools or ()], indent=4)
    return {"tools": tools, "functions": functions, "datetime": f"{date.today():%b %d %Y}"}


def with_reasoning(message: Plain, reasoning: str, place: str) -> Plain:
    if place != "parts":
        return message | {place: reasoning}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def as_parts(message: Plain) -> Plain:
    if not isinstance(content := message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}


class Prober:
    """Finds the template's traits, and from then on renders as they demand."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.traits = TemplateTraits()
        self.refusal = ""  # the first
        self._has_tools = False
        self._find_content_form()
        self._has_tools = True
        self._find_tool_traits()
        self._find_history_traits()
        self._find_system_traits()

    def render(self, *messages: Plain, thinks: bool = True, **variables: Any) -> str:
        """Empty if the template refuses."""
        tools = [_tool(name) for name in NAMES] if self._has_tools else None
        given = dict.fromkeys(THINKING_SWITCHES, thinks) | tool_variables(tools, self.traits)
        given["messages"] = list(map(as_parts, messages) if self.traits.needs_parts else messages)
        try:
            text = self._template.render(given | variables, _MAX_STEPS)
        except TemplateRefusal as refusal:
            self.refusal = self.refusal or str(refusal)[:200]
            return ""
        return text if len(text) <= _MAX_CHARACTERS else ""

    def reply(self, *messages: Plain, **options: Any) -> str:
        """What the template writes after the text of a first question."""
        return self.render(_USER, *messages, **options).rpartition(QUESTION)[2]

    def prompt(self, *, thinks: bool = True) -> str:
        return self.reply(thinks=thinks, add_generation_prompt=True)

    def assistant(
        self, content: str = "", calls: Sequence[Probe] = (), *, thought: str = ""
    ) -> Plain:
        message: Plain = {"role": "assistant", "content": content or self.traits.no_content}
        if calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        if thought and (place := self.traits.reasoning_place):
            return with_reasoning(message, thought, place)
        return message

    def _call(self, call: Probe) -> Plain:
        as_text = self.traits.wants_text_arguments
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _set(self, **traits: Any) -> None:
        self.traits = replace(self.traits, **traits)

    def _find_content_form(self) -> None:
        if QUESTION not in self.render(_USER):
            self._set(needs_parts=_is_written(QUESTION, self.render(as_parts(_USER))))
        self.refusal = ""

    def _find_tool_traits(self) -> None:
        if not self.render(_USER):
            self._set(wants_functions=True)
            self._set(wants_functions=bool(self.render(_USER)))
        self._has_tools = bool(self.render(_USER))
        is_listed = NAMES[0] in self.render(_USER, add_generation_prompt=True)
        named_only = [{"type": "function", "function": {"name": NAMES[0]}}]
        self._set(
            lists_tools=is_listed,
            needs_tools=is_listed and not self.render(_USER, tools=None),
            needs_descriptions=is_listed and not self.render(_USER, tools=named_only),
        )

    def _find_system_traits(self) -> None:
        if not self.render(_USER):
            return
        answer = self.assistant(CONTENT)
        self._set(
            has_system_role=self._shows_system(_SYSTEM, _USER),
            takes_later_system=self._shows_system(_SYSTEM, _LATER_SYSTEM, _USER)
            and self._shows_system(_SYSTEM, _USER, answer, _LATER_SYSTEM, _USER),
            keeps_system_at_results=not self.traits.renders_results
            or self._shows_system(_SYSTEM, _USER, *self._call_and_result()),
        )
        text = self.render(_SYSTEM, _USER, answer, _LATER_SYSTEM, _USER)
        is_in_place = 0 <= text.find(CONTENT) < text.find(_LATER_SYSTEM["content"])
        self._set(keeps_system_in_place=self.traits.takes_later_system and is_in_place)

    def _shows_system(self, *messages: Plain) -> bool:
        """Some have a prompt of their own in its place when there are tools, but not otherwise."""
        texts = [message["content"] for message in messages if message["role"] == "system"]
        shown = self.render(*messages), self.render(*messages, tools=None)
        return any(shown) and all(text in each for each in shown if each for text in texts)

    def _call_and_result(self) -> tuple[Plain, Plain]:
        has_calls = self.traits.renders_calls
        turn = self.assistant("", ONE_CALL) if has_calls else self.assistant(CONTENT)
        return turn, {"role": "tool", "name": NAMES[0], "tool_call_id": IDS[0], "content": RESULT}

    def _find_history_traits(self) -> None:
        self._find_call_traits()
        has_calls = self.traits.renders_calls
        # A template that writes any role as it is given was not trained on this one.
        is_known = has_calls or "tool" in self._template.source
        self._set(renders_results=is_known and RESULT in self.reply(*self._call_and_result()))
        if self.traits.renders_results:
            refusal, (call, result) = self.refusal, self._call_and_result()
            self._set(takes_result_parts=_is_written(RESULT, self.reply(call, as_parts(result))))
            self.refusal = refusal
        self._find_reasoning_place()
        if has_calls:
            self._set(
                takes_text_with_calls=KEYS[0] in self.reply(self.assistant(CONTENT, ONE_CALL)),
                takes_text_with_both=KEYS[0]
                in self.reply(self.assistant(CONTENT, ONE_CALL, thought=THOUGHT)),
            )

    def _find_call_traits(self) -> None:
        written = {}
        for no_content in ("", None):
            for as_text in (False, True):
                self._set(no_content=no_content, wants_text_arguments=as_text)
                if KEYS[0] in (text := self.reply(self.assistant("", ONE_CALL))):
                    written[self.traits] = text
            if written:
                break
        # One that prints a dict as Python does was expecting text, unless it quotes text again.
        unlikely = (f"{{'{KEYS[0]}'", f'\\"{KEYS[0]}')
        ranked = sorted(
            written, key=lambda each: [text in written[each] for text in unlikely][::-1]
        )
        self._set(no_content="", wants_text_arguments=False)
        if ranked:
            self.traits = replace(
                ranked[0],
                renders_calls=True,
                takes_text_arguments=any(each.wants_text_arguments for each in written),
                keeps_text_arguments=len(written) > len(set(written.values())),
            )

    def _find_reasoning_place(self) -> None:
        turns = [(CONTENT, ()), *([("", ONE_CALL)] if self.traits.renders_calls else [])]
        for place in (*_REASONING_FIELDS, "parts"):
            self._set(reasoning_place=place)
            for content, calls in turns:
                if _is_written(
                    THOUGHT, self.reply(self.assistant(content, calls, thought=THOUGHT))
                ):
                    return
        self._set(reasoning_place=None)


def _is_written(word: str, text: str) -> bool:
    """And not just printed with the list or the object that holds it."""
    return word in text and f"'{word}'" not in text and f'"{word}"' not in text


def _tool(name: str) -> Plain:
    """Says all that any template insists on."""
    properties = {key: {"type": "string", "description": "A value."} for key in KEYS[:1]}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}
