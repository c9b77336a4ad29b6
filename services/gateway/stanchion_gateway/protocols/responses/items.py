"""The items of a conversation in /v1/responses, and the neutral messages that they make."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, model_validator

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.tasks import Message, Role, ToolCall
from stanchion_gateway.protocols.left_out import LeftOut, unreadable_media
from stanchion_gateway.protocols.opaque_thinking import decode_thinking
from stanchion_gateway.protocols.openai import custom_tools
from stanchion_gateway.protocols.openai.conversation import Content, content_text, follows_result
from stanchion_gateway.protocols.responses.toolbox import SEARCH, OfferedTool, Toolbox, flat_name
from stanchion_gateway.protocols.shapes import FAIL_FAST, Shape, required

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
# What OpenAI's own tools and models leave in a conversation.
_HOSTED = re.compile(
    r"\w+_call(_output)?|mcp_\w+|program(_output)?|\w*compaction|\w+_(update|reminder|deadline)"
)
_THINKING, _TEXT, _CALLING = range(3)


class InputItem(Shape):
    """Has the fields of every type."""

    type: str = "message"
    id: str | None = None
    role: Role | None = None
    content: Content | None = None
    encrypted_content: str = ""
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = "{}"
    input: str = ""
    output: Content = ""
    tools: Annotated[list[OfferedTool], FAIL_FAST] = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _read_type(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kind = given.get("type")
        if kind == "configuration_update" and (given.get("text") or given.get("tools")):
            raise ValueError("must not change text or tools; set those in the request itself")
        if _is_hosted(kind):
            return {"type": kind}  # its fields have shapes of their own, and are never read
        is_reference = {name for name, value in given.items() if value is not None} == {"id"}
        return given | {"type": "item_reference"} if is_reference else given


def _is_hosted(kind: object) -> bool:
    return isinstance(kind, str) and kind not in _CALLS + _RESULTS and bool(_HOSTED.fullmatch(kind))


def read_items(
    items: Sequence[tuple[str, InputItem]], toolbox: Toolbox, left_out: LeftOut
) -> list[Message]:
    """Each item comes with the field that holds it. Those that bring tools add to the toolbox."""
    messages: list[Message] = []
    last_user = max((i for i, (_, item) in enumerate(items) if item.role == "user"), default=-1)
    # Thinking, text and calls are separate items here, but in that order they are one turn.
    reached = _THINKING  # the last of them in the latest turn

    def turn(part: int) -> Message:
        nonlocal reached
        is_open = messages and messages[-1].role == "assistant"
        if not is_open or part <= reached < _CALLING:  # nothing may part a call from its result
            messages.append(Message("assistant"))
        reached = _CALLING if messages[-1].calls else part
        return messages[-1]

    for index, (param, item) in enumerate(items):
        # An answer cannot do without its question.
        is_question = index == last_user and not follows_result(messages)
        if item.type in ("message", "agent_message"):
            text = content_text(
                item.content or "", f"{param}.content", left_out, is_needed=is_question
            )
        if item.type in ("tool_search_output", "additional_tools"):
            toolbox.add(item.tools, f"{param}.tools", may_repeat=True)
        if item.type in _RESULTS:
            messages.append(Message("tool", _result(item, param, left_out), call_id=item.call_id))
        elif item.type in _CALLS:
            turn(_CALLING).calls.append(_call(item, param))
        elif item.type == "reasoning":
            answer = turn(_THINKING)
            answer.reasoning = _joined(answer.reasoning, _thinking(item, param, left_out))
        elif item.type == "agent_message":
            messages.append(Message("user", text))
        elif _is_hosted(item.type):
            left_out.history(item.type)
        elif item.type == "message":
            if (role := required(item.role, f"{param}.role")) == "assistant":
                answer = turn(_TEXT)
                answer.content = _joined(answer.content, text)
            else:
                required(item.content, f"{param}.content")
                messages.append(Message(role, text))
        elif item.type != "additional_tools":
            complaint = f"is {item.type[:40]!r}; send a message, a call, its output or reasoning"
            raise bad_field(f"{param}.type", complaint)
    return messages


def _joined(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def _thinking(item: InputItem, param: str, left_out: LeftOut) -> str:
    num_images = len(left_out.images)
    text = content_text(item.content or "", f"{param}.content", left_out)
    if images := left_out.images[num_images:]:
        raise unreadable_media(images[0].kind, images[0].param)
    return text or decode_thinking(item.encrypted_content)


def _call(item: InputItem, param: str) -> ToolCall:
    if item.type == "tool_search_call":
        return ToolCall(item.call_id, SEARCH, item.arguments)
    name = flat_name(required(item.name, f"{param}.name"), item.namespace)
    if item.type == "custom_tool_call":
        return custom_tools.as_call(item.call_id, name, item.input)
    return ToolCall(item.call_id, name, item.arguments)


def _result(item: InputItem, param: str, left_out: LeftOut) -> str:
    if item.type != "tool_search_output":
        return content_text(item.output, f"{param}.output", left_out)
    found = Toolbox(left_out)
    found.add(item.tools, param)
    return f"These tools are now available: {', '.join(found.origins) or 'none'}."
