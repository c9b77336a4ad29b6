"""Anthropic's messages and their content blocks, and the neutral messages that they make."""

import re
from collections.abc import Container, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.data_url import is_data_url
from stanchion_gateway.pipeline.tasks import FileId, Image, Message, ToolCall
from stanchion_gateway.protocols.left_out import LeftOut, unreadable_media
from stanchion_gateway.protocols.messages.tool_list import ToolDefinition
from stanchion_gateway.protocols.opaque_thinking import decode_thinking
from stanchion_gateway.protocols.shapes import FAIL_FAST, Shape, absent, required

# It changes with every request, and so would keep any prefix from being found again.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")
# The calls and results of tools that Anthropic runs, and its notes to itself.
_HOSTED = re.compile(r"\w+_tool_(use|result|listing)|redacted_thinking|container_upload|fallback")
_MEDIA = ("document", "audio", "video", "browser_state")


class Source(Shape):
    type: str = ""
    data: str = ""
    url: str = ""
    file_id: str = ""
    content: "Content" = ""

    @property
    def image_source(self) -> str | FileId:
        if self.data:
            return self.data if is_data_url(self.data) else f"data:;base64,{self.data}"
        return FileId(self.file_id) if self.file_id else self.url


class ChangedTool(Shape):
    name: str = ""
    definition: ToolDefinition | None = None


class Block(Shape):
    """Has the fields of every type."""

    type: str = "text"
    text: str | None = None
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = Field(default={})
    tool_use_id: str | None = None
    content: "Content" = ""
    is_error: bool = False
    source: Source | str = ""
    title: str = ""
    context: str = ""
    tool_name: str = ""
    tool: ChangedTool = ChangedTool()

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted(cls, given: object) -> object:
        """Their fields have shapes of their own, and are never read."""
        kind = given.get("type") if isinstance(given, dict) else None
        return {"type": kind} if isinstance(kind, str) and _HOSTED.fullmatch(kind) else given


Content = str | Annotated[list[Block], FAIL_FAST]
_Placed = tuple[str, Block]  # with the field that holds it


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    clear_at: str = "never"

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        """A system turn may bring only settings."""
        if self.role != "system" and "content" not in self.model_fields_set:
            raise absent("content")
        return self


def system_text(system: Content, left_out: LeftOut) -> str:
    texts = (_text(block, param, left_out) for param, block in _placed(system, "system"))
    return "\n\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


def read_turns(turns: list[Turn], left_out: LeftOut) -> Iterator[Message]:
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
    shown = (
        (index, turn)
        for index, turn in enumerate(turns)
        if turn.clear_at != "next_user_message" or index > last_user
    )
    # Neighbours with one role are one turn.
    for role, group in groupby(shown, key=lambda pair: pair[1].role):
        places = {i: _placed(turn.content, f"messages[{i}].content") for i, turn in group}
        blocks = [block for placed in places.values() for block in placed]
        if role == "assistant":
            yield _answer(blocks, left_out)
        elif role == "user":
            asked = {param for param, _ in places.get(last_user, ())}
            yield from _results_and_question(blocks, asked, left_out)
        elif text := _joined(blocks, left_out):
            yield Message("system", text)


def tool_changes(turns: list[Turn]) -> Iterator[tuple[str, Block]]:
    for index, turn in enumerate(turns):
        if turn.role == "system":
            for param, block in _placed(turn.content, f"messages[{index}].content"):
                if block.type in ("tool_addition", "tool_removal"):
                    yield param, block


def _placed(content: Content, param: str) -> list[_Placed]:
    if isinstance(content, str):
        return [(param, Block(text=content))]
    return [(f"{param}[{index}]", block) for index, block in enumerate(content)]


def _answer(blocks: list[_Placed], left_out: LeftOut) -> Message:
    message, thoughts, texts = Message("assistant"), [], []
    for param, block in blocks:
        if block.type == "thinking":
            thoughts.append(block.thinking or decode_thinking(block.signature))
        elif block.type == "tool_use":
            id_, name = required(block.id, f"{param}.id"), required(block.name, f"{param}.name")
            message.calls.append(ToolCall(id_, name, block.input))
        else:
            texts.append((param, block))
    message.reasoning = "\n".join(filter(None, thoughts)) or None
    message.content = _joined(texts, left_out)
    return message


def _results_and_question(
    blocks: list[_Placed], asked: set[str], left_out: LeftOut
) -> Iterator[Message]:
    """`asked` are the blocks that the answer is to be about, and cannot do without."""
    rest = [(param, block) for param, block in blocks if block.type != "tool_result"]
    for param, block in blocks:
        if block.type == "tool_result":
            text = _joined(_placed(block.content, f"{param}.content"), left_out)
            call_id = required(block.tool_use_id, f"{param}.tool_use_id")
            yield Message("tool", f"Error: {text}" if block.is_error else text, call_id=call_id)
    has_results = len(rest) < len(blocks)  # beside which a client may put what a tool returned
    if (text := _joined(rest, left_out, () if has_results else asked)) or not has_results:
        yield Message("user", text)


def _joined(blocks: list[_Placed], left_out: LeftOut, needed: Container[str] = ()) -> str:
    texts = (_text(block, param, left_out, param in needed) for param, block in blocks)
    return "\n".join(filter(None, texts))


def _is_media(block: Block) -> bool:
    is_text = isinstance(block.source, Source) and block.source.type in ("text", "content")
    return block.type in _MEDIA and not is_text


def _text(block: Block, param: str, left_out: LeftOut, is_needed: bool = False) -> str:
    if block.type == "text":
        return required(block.text, f"{param}.text")
    if block.type == "image":
        source = block.source if isinstance(block.source, str) else block.source.image_source
        return left_out.image(Image(param, source, block.type, is_needed))
    if _is_media(block):
        if is_needed:
            raise unreadable_media(block.type, param)
        return left_out.media(block.type)
    if _HOSTED.fullmatch(block.type):
        left_out.history(block.type)
        return ""
    match block.type, block.source:
        case "document", Source(data=data, content=content):
            text = data or _joined(_placed(content, f"{param}.source.content"), left_out)
            return "\n".join(filter(None, [block.title, block.context, text]))
        case "search_result" | "compaction", str(source):
            text = _joined(_placed(block.content, f"{param}.content"), left_out)
            return "\n".join(filter(None, [block.title, source, text]))
        case "tool_reference", _:
            return f"The tool {block.tool_name} is available."
        case "tool_addition" | "tool_removal", _:
            name = block.tool.definition.name if block.tool.definition else block.tool.name
            state = "available" if block.type == "tool_addition" else "no longer available"
            return f"The tool {name} is {state}." if name else ""
    raise bad_field(f"{param}.type", f"is {block.type[:40]!r}, which is no block for this place")
