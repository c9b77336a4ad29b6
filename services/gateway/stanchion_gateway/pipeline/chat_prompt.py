"""Turns a conversation into the text of a prompt."""

import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from stanchion_gateway.json_input import missing_field
from stanchion_gateway.protocols.openai.options import Content, ContentPart, Conversation, Message
from stanchion_gateway.text.chat_template import ChatTemplate, TemplateRefusal
from stanchion_gateway.text.codec import Codec
from stanchion_gateway.text.control_text import ControlText, map_strings
from stanchion_shared.errors import bad_request

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")
_PUNCTUATION = re.compile(r"[^\w\s]")


def choose_template(codec: Codec, *, has_tools: bool) -> ChatTemplate:
    name = "tool_use" if has_tools and "tool_use" in codec.templates else "default"
    if name not in codec.templates:
        raise bad_request(
            "This model has no chat template; use /v1/completions, or start its worker with "
            "--chat-template.",
            param="messages",
            code="no_chat_template",
        )
    return codec.templates[name]


def plain_messages(conversation: Conversation) -> list[dict[str, Any]]:
    """The messages as templates expect them: plain data, each content one string."""
    return [_plain(message, f"messages[{i}]") for i, message in enumerate(conversation.messages)]


def content_text(content: Content, param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_text(part, f"{param}[{i}]") for i, part in enumerate(content))


def render_prompt(
    codec: Codec,
    template: ChatTemplate,
    conversation: Conversation,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]] | None,
) -> str:
    """Encode the result with `Tokenizer.encode_aliased`."""
    is_continued = conversation.continue_final_message
    if is_continued and conversation.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt are both true; keep one."
        raise bad_request(message, param="continue_final_message")
    controls = codec.tokenizer.controls
    variables = controls.shield(
        {
            **_options(conversation),
            "messages": messages,
            "tools": tools,
            "documents": conversation.documents,
            "add_generation_prompt": conversation.add_generation_prompt is not False
            and not is_continued,
        }
    )
    render = partial(_render_open, template) if is_continued else template.render
    try:
        return controls.unshield(_alias_assembled(controls, render, variables))
    except TemplateRefusal as refusal:
        reason = controls.unshield(controls.unalias(str(refusal)))
        message = f"The model's chat template refused these messages: {reason}"
        raise bad_request(message, param="messages") from None


def _alias_assembled(
    controls: ControlText, render: Callable[[dict[str, Any]], str], variables: dict[str, Any]
) -> str:
    """Renders, and finds out whose pieces make the control tokens that have no alias.

    Some templates put their own together, as in `'<|' + role + '|>'`. Those are the ones that are
    still there once no text of the client's could be part of one.
    """
    text = render(variables)
    if not (assembled := controls.find(text)):
        return text
    cores = {_PUNCTUATION.sub("", token).casefold() for token in assembled}

    def defuse(given: str) -> str:
        return "~" if given.strip().casefold() in cores else _PUNCTUATION.sub("~", given)

    defused = {name: map_strings(defuse, value) for name, value in variables.items()}
    for message, original in zip(defused["messages"], variables["messages"], strict=True):
        message["role"] = original["role"]
    own = controls.find(render(defused))
    spellings = set(own)
    if [token for token in assembled if token in spellings] != own:
        raise TemplateRefusal("it would make a control token out of pieces of their text")
    return controls.alias(text, only=spellings)


def _options(conversation: Conversation) -> dict[str, Any]:
    for name in _OWN_VARIABLES:
        if name in conversation.chat_template_kwargs:
            message = f"chat_template_kwargs cannot set {name}; use the request's own field."
            raise bad_request(message, param="chat_template_kwargs")
    options: dict[str, Any] = {}
    if effort := conversation.reasoning_effort:
        # Qwen's templates read `enable_thinking`, and DeepSeek's `thinking`.
        options = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        options["reasoning_effort"] = effort
    return options | conversation.chat_template_kwargs


def _render_open(template: ChatTemplate, variables: dict[str, Any]) -> str:
    """Renders up to the end of the last message's content, leaving its turn open."""
    mark = secrets.token_hex(12)
    *earlier, final = variables["messages"]
    marked = [*earlier, final | {"content": f"{final['content']}{mark} "}]
    before, found, after = template.render(variables | {"messages": marked}).rpartition(mark)
    if not found:
        raise TemplateRefusal("it leaves out the final message, so that cannot be continued")
    return before if after.startswith(" ") else before.rstrip()  # as the template would trim it


def _plain(message: Message, param: str) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise missing_field(f"{param}.content")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [call.model_dump() for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content_text(message.content or message.refusal or "", f"{param}.content"),
        **{name: value for name, value in optional.items() if value},
    }


def _text(part: ContentPart | str, param: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in _TEXT_PARTS:
        raise bad_request(
            f"{param} has the type {part.type[:40]!r}, but image, audio, video and file input are "
            "not supported; send text parts only.",
            param=param,
            code="unsupported_parameter",
        )
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise missing_field(f"{param}.text")
    return text
