"""Puts tools, earlier calls and their results into a prompt.

Whatever the model's template can render is left to it. The rest is written into the messages.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from stanchion_gateway.dialects.dialect import CallFormat, Dialect
from stanchion_gateway.json_input import parse_json
from stanchion_gateway.text.chat_template import ChatTemplate, TemplateRefusal
from stanchion_shared.errors import RequestError
from stanchion_shared.wire.sequences import GrammarSpec

Plain = dict[str, Any]

_INSTRUCTIONS = """\
You can call these functions, each described in JSON:

{tools}

To call a function, write exactly this:

{example}"""
_FREE_ANSWER = "If no function is needed, just answer."
_JSON_ANSWER = "If no function is needed, or once you have the results, give your final answer as "


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools, found by trying it."""

    lists_tools: bool = False
    renders_calls: bool = False
    wants_text_arguments: bool = False


@lru_cache(maxsize=64)
def probe_template(template: ChatTemplate) -> ToolSupport:
    function = {
        "name": "probed_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    }
    question = {"role": "user", "content": "Go."}

    def render(*messages: Plain) -> str:
        try:
            tools = [{"type": "function", "function": function}]
            return template.render({"messages": [question, *messages], "tools": tools})
        except TemplateRefusal:
            return ""

    def renders_call(arguments: object) -> bool:
        call = {"id": "123456789", "function": {"name": "probed_call", "arguments": arguments}}
        text = render(
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **call}]},
            {"role": "tool", "content": "probed_result", "tool_call_id": call["id"]},
        )
        is_python = "{'probed_key'" in text  # the template printed a dict where it expected text
        return not is_python and all(f"probed_{part}" in text for part in ("call", "key", "result"))

    takes_objects = renders_call({"probed_key": 1})
    takes_text = not takes_objects and renders_call('{"probed_key": 1}')
    return ToolSupport("probed_tool" in render(), takes_objects or takes_text, takes_text)


def add_tools(
    messages: list[Plain],
    tools: list[Plain],
    dialect: Dialect,
    support: ToolSupport,
    *,
    json_format: GrammarSpec | None,
    max_depth: int,
) -> tuple[list[Plain], list[Plain] | None]:
    """Returns the template's variables `messages` and `tools`.

    A model that is not told of a `json_format` would answer in prose, find that masked, and have
    only a call left to write.
    """
    if support.renders_calls:
        messages = [
            fitted
            for message in messages
            for fitted in _fit(message, dialect.calls, support, max_depth)
        ]
    else:
        messages = _write_out_history(messages, dialect)
    if not tools or (support.lists_tools and json_format is None):
        return messages, tools or None
    answer = _describe_answer(json_format)
    if support.lists_tools:
        return _instruct(messages, answer), tools
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(_to_text(tool["function"]) for tool in tools),
        example=dialect.calls.render([("function_name", '{"parameter": "value"}')]),
    )
    return _instruct(messages, f"{instructions}\n\n{answer}"), None


def _describe_answer(json_format: GrammarSpec | None) -> str:
    if json_format is None:
        return _FREE_ANSWER
    if json_format.kind == "json_object":
        return f"{_JSON_ANSWER}a JSON object, and nothing else."
    schema = msgspec.json.format(json_format.source, indent=0)
    return f"{_JSON_ANSWER}JSON that fits this schema, and nothing else:\n\n{schema}"


def _instruct(messages: list[Plain], instructions: str) -> list[Plain]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]


def _fit(
    message: Plain, call_format: CallFormat, support: ToolSupport, max_depth: int
) -> list[Plain]:
    if "tool_call_id" in message:
        message = message | {"tool_call_id": call_format.fit_call_id(message["tool_call_id"])}
    if "tool_calls" not in message:
        return [message]
    calls = []
    for call in message["tool_calls"]:
        given = call["function"]["arguments"]
        arguments = _to_text(given) if support.wants_text_arguments else _parse(given, max_depth)
        function = call["function"] | {"arguments": arguments}
        calls.append(call | {"id": call_format.fit_call_id(call["id"]), "function": function})
    if call_format.allows_several:
        return [message | {"tool_calls": calls}]
    return [message | {"tool_calls": [call]} for call in calls]


def _write_out_history(messages: list[Plain], dialect: Dialect) -> list[Plain]:
    written: list[Plain] = []
    joined: dict[int, list[str]] = {}  # many templates insist that turns alternate
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        content = message["content"]
        if is_result:
            content = dialect.result.format(content)
        if follows_result and message["role"] in ("tool", "user"):
            joined.setdefault(len(written) - 1, [written[-1]["content"]]).append(content)
        elif is_result:
            written.append({"role": "user", "content": content})
        elif "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = dialect.calls.render([(f["name"], _to_text(f["arguments"])) for f in functions])
            rest = {name: value for name, value in message.items() if name != "tool_calls"}
            written.append(rest | {"content": f"{content}\n{calls}" if content else calls})
        else:
            written.append(message)
        follows_result = is_result
    for index, contents in joined.items():
        written[index]["content"] = "\n".join(contents)
    return written


def _to_text(value: object) -> str:
    return (value or "{}") if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parse(arguments: str | Plain, max_depth: int) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_json(arguments or "{}", max_depth=max_depth)
    except RequestError:  # a call that was cut short must not spoil the chat from then on
        return arguments
