"""Renders a chat through the model's template, in which no client's text can forge a turn."""

import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from stanchion_gateway.dialects.layout import Layout, layout_after, openings_unlike_json
from stanchion_gateway.pipeline.flat_tools import flatten_tools
from stanchion_gateway.pipeline.image_prompt import PromptImages, text_of, with_image_parts
from stanchion_gateway.pipeline.prompt_limits import PromptLimits
from stanchion_gateway.pipeline.tasks import Chat, GenerationTask, Message, PromptTask
from stanchion_gateway.pipeline.tool_choice import offer_calls
from stanchion_gateway.pipeline.tool_prompt import chat_variables
from stanchion_gateway.pipeline.turn_joining import alternating, with_system_in_turns
from stanchion_gateway.text.codec import Codec
from stanchion_gateway.text.control_text import ControlText, map_strings
from stanchion_gateway.text.tokenizer import Tokenizer
from stanchion_shared.dialects.analysis import as_generic
from stanchion_shared.dialects.chat_template import ChatTemplate, TemplateRefusal
from stanchion_shared.dialects.markup import before_any
from stanchion_shared.dialects.notation import JSON
from stanchion_shared.dialects.probes import THINKING_SWITCHES, as_parts, tool_variables
from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.prefixes import common_length
from stanchion_shared.wire.images import IMAGE_TEMPLATE, ImageSpan

_PUNCTUATION = re.compile(r"[^\w\s]")
_NEXT_TURN = [{"role": "assistant", "content": "~"}, {"role": "user", "content": "~"}]
_MAX_CONTINUED_CALL_CHARACTERS = 2**15
_END_CHARACTERS = 1024  # of a prompt, in which its last markers are looked for
_LEAD_CHARACTERS = 256  # before two texts part, so that a cut there changes no token at the parting


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    layout: Layout
    num_transient: int | None = None  # how many of its last tokens the chat's next turn will lack
    ignored: tuple[str, ...] = ()
    images: tuple[ImageSpan, ...] = ()


class _RefusedError(RequestError):
    """By the template."""


def encode_chat(task: PromptTask, chat: Chat, limits: PromptLimits) -> ChatPrompt:
    refusals = []
    for form, ignored in _forms(chat):
        try:
            return _encode_chat(task, form, limits)._replace(ignored=ignored)
        except _RefusedError as refusal:
            refusals.append(refusal)
    raise refusals[-1]


def _forms(chat: Chat) -> Iterator[tuple[Chat, tuple[str, ...]]]:
    """The chat, then forms of it that a stricter template may take, with what each leaves out."""
    yield chat, ()
    forms = [chat]
    if chat.may_join_turns and (joined := alternating(chat)) != chat:
        forms.append(joined)
        yield joined, ()
    # Agents name an effort on every turn, and a template may know only some.
    if effort := chat.reasoning_effort:
        variables = {
            **dict.fromkeys(THINKING_SWITCHES, effort != "none"),
            **chat.template_variables,
        }
        note = f"the effort {effort[:40]!r}, which the model's chat template refuses."
        for form in forms:
            yield form._replace(reasoning_effort=None, template_variables=variables), (note,)


def _encode_chat(task: PromptTask, chat: Chat, limits: PromptLimits) -> ChatPrompt:
    settings, codec, param = limits.model.settings, limits.model.codec, limits.param
    controls = codec.tokenizer.controls
    has_tools = bool(chat.tools) and chat.tool_choice.mode != "none"
    name = _template_name(codec, param, has_tools=has_tools, has_images=bool(task.loaded_images))
    template, dialect = codec.templates[name], limits.model.dialect(name)
    constraint = task.constraint if has_tools and chat.tool_choice.mode == "auto" else None
    if constraint and not (dialect.content.starts or openings_unlike_json(dialect.calls)):
        dialect = as_generic(dialect)  # its own calls could not be told from a JSON answer
    calls = offer_calls(chat, dialect.calls, task.names, settings)
    if chat.may_join_turns and not dialect.traits.keeps_system_in_place:
        chat = with_system_in_turns(chat)
    messages = list(map(_plain, chat.messages))
    offered = [
        {"type": "function", "function": {k: v for k, v in tool._asdict().items() if v is not None}}
        for tool in (chat.tools if calls else ())
    ]
    limits.refuse_hopeless(_num_characters(messages, offered), len(messages))
    variables = {**chat.template_defaults, **settings.default_chat_template_kwargs}
    if effort := chat.reasoning_effort:
        variables |= dict.fromkeys(THINKING_SWITCHES, effort != "none")
        variables["reasoning_effort"] = effort
    variables |= chat.template_variables
    variables |= chat_variables(
        messages,
        offered,
        dialect,
        json_format=constraint.grammar if constraint and constraint.is_json else None,
        max_depth=settings.max_json_depth,
        mark=controls.alias,
    )
    variables["messages"], in_order = with_image_parts(
        limits.model, variables["messages"], dialect.traits, task.loaded_images
    )
    images = PromptImages(limits.model, in_order, param)
    try:
        text = _render(controls, template, chat, variables, param)
    except RequestError:
        if not variables["tools"]:
            raise
        variables |= tool_variables(flatten_tools(variables["tools"]), dialect.traits)
        text = _render(controls, template, chat, variables, param)
    _require_each_image_once(images, text)
    prompt_ids, spans = images.encode(limits.readable(text), task.add_special_tokens)
    codec.check_token_ids(prompt_ids, param)
    continued = None
    if chat.ending == "continued":
        continued = controls.unalias(text_of(variables["messages"][-1]))
    layout = layout_after(controls.unalias(text[-_END_CHARACTERS:]), continued, dialect, calls)
    _refuse_long_calls(layout, task.n if isinstance(task, GenerationTask) else 1, param)
    if limits.model.card.resumes_anywhere or chat.ending != "new_turn":
        return ChatPrompt(prompt_ids, layout, images=spans)
    next_turn = list(map(as_parts, _NEXT_TURN)) if dialect.traits.needs_parts else _NEXT_TURN
    later = variables | {"messages": [*variables["messages"], *next_turn]}
    num_transient = _num_transient(codec.tokenizer, template, later, text, images)
    return ChatPrompt(prompt_ids, layout, num_transient, images=spans)


def _require_each_image_once(images: PromptImages, text: str) -> None:
    if images.images and (num_written := images.count_in(text)) != len(images.images):
        fault = "drops" if num_written < len(images.images) else "repeats"
        message = (
            f"The model's chat template {fault} images: it wrote {num_written} for the "
            f"{len(images.images)} of these messages. Put them in a user's message, or start the "
            "worker with a --chat-template that writes each once."
        )
        raise bad_request(message, param=images.param)


def _refuse_long_calls(layout: Layout, num_choices: int, param: str) -> None:
    """Each choice's parser reads the calls of a continued message again, on the event loop."""
    start, limit = layout.answer_start, _MAX_CONTINUED_CALL_CHARACTERS // num_choices
    if len(start) <= limit or layout.calls is None or layout.calls.format.notation == JSON:
        return
    if len(start) - len(before_any(start, layout.triggers)) > limit:
        message = f"The final message may have at most {limit} characters of calls; shorten it."
        raise bad_request(message, param=param, code="limit_exceeded")


def _num_transient(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    later: dict[str, Any],
    text: str,
    images: PromptImages,
) -> int | None:
    """Renders a next turn to see. A template may drop the answer's header, or earlier thinking."""
    try:
        later_text = render_aliased(tokenizer.controls, template.render, later)
    except TemplateRefusal:
        return None
    text, later_text = images.expand(text), images.expand(later_text)
    start = max(common_length(text, later_text, len(text)) - _LEAD_CHARACTERS, 0)
    tail, later_tail = [
        tokenizer.encode_aliased(each[start:], add_special_tokens=False)
        for each in (text, later_text)
    ]
    return len(tail) - common_length(tail, later_tail, len(tail))


def _num_characters(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> int:
    """Of the parts of a chat that every template writes out."""
    calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
    num_in_content = sum(len(message["content"]) for message in messages)
    return num_in_content + len(msgspec.json.encode([calls, tools]))


def _template_name(codec: Codec, param: str, *, has_tools: bool, has_images: bool) -> str:
    if has_images and IMAGE_TEMPLATE in codec.templates:
        return IMAGE_TEMPLATE
    name = "tool_use" if has_tools and "tool_use" in codec.templates else "default"
    if name not in codec.templates:
        raise bad_request(
            "This model has no chat template; use /v1/completions, or start its worker with "
            "--chat-template.",
            param=param,
            code="no_chat_template",
        )
    return name


def _plain(message: Message) -> dict[str, Any]:
    """As templates expect it."""
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in message.calls
        ],
        "tool_call_id": message.call_id,
    }
    given = {name: value for name, value in optional.items() if value}
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.content, **given}


def _render(
    controls: ControlText, template: ChatTemplate, chat: Chat, variables: dict[str, Any], param: str
) -> str:
    variables.update(documents=chat.documents, add_generation_prompt=chat.ending == "new_turn")
    render = partial(_render_open, template) if chat.ending == "continued" else template.render
    try:
        return render_aliased(controls, render, variables)
    except TemplateRefusal as refusal:
        reason = controls.unshield(controls.unalias(str(refusal)))
        message = f"The model's chat template refused these messages: {reason}"
        raise _RefusedError(bad_request(message, param=param).problem) from None


def render_aliased(
    controls: ControlText, render: Callable[[dict[str, Any]], str], variables: dict[str, Any]
) -> str:
    return controls.unshield(_alias_assembled(controls, render, controls.shield(variables)))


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
    real = set(own)
    if [token for token in assembled if token in real] != own:
        raise TemplateRefusal("it would make a control token out of pieces of their text")
    return controls.alias(text, only=real)


def _render_open(template: ChatTemplate, variables: dict[str, Any]) -> str:
    """Renders up to the end of the last message's content, leaving its turn open."""
    mark = secrets.token_hex(12)
    *earlier, final = variables["messages"]
    if isinstance(content := final["content"] or "", str):
        content += f"{mark} "
    elif content[-1]["type"] == "text":
        content = [*content[:-1], {"type": "text", "text": f"{content[-1]['text']}{mark} "}]
    else:
        content = [*content, {"type": "text", "text": f"{mark} "}]
    marked = [*earlier, final | {"content": content}]
    before, found, after = template.render(variables | {"messages": marked}).rpartition(mark)
    if not found:
        raise TemplateRefusal("it leaves out the final message, so that cannot be continued")
    return before if after.startswith(" ") else before.rstrip()  # as the template would trim it
