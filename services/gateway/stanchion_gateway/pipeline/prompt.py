"""The first stage: a task's prompts as tokens, and what may follow them besides content."""

from typing import Any

import msgspec

from stanchion_gateway.dialects.detection import choose_dialect, choose_reasoning
from stanchion_gateway.dialects.layout import Layout, layout_after
from stanchion_gateway.pipeline.chat_prompt import choose_template, plain_message, render_chat
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.prompt_limits import PromptLimits
from stanchion_gateway.pipeline.tasks import Chat, GenerationTask, PromptTask
from stanchion_gateway.pipeline.tool_choice import offer_calls
from stanchion_gateway.pipeline.tool_prompt import ToolSupport, add_tools, probe_template
from stanchion_shared.errors import bad_request


def fit_prompts(
    model: Model, task: GenerationTask, max_tokens: int
) -> tuple[list[list[int]], Layout]:
    """Each leaves room for an answer."""
    param, prompts = task.names.prompt, []
    limits = PromptLimits(model.card, model.codec, param, task.truncate_prompt_tokens)
    if isinstance(task.prompt, Chat):
        prompt_ids, layout = _encode_chat(model, task, task.prompt, limits)
        return [limits.fit(prompt_ids, max_tokens)], layout
    for prompt in task.prompt:
        if not prompt:
            raise bad_request(f"{param} is empty; give at least one token.", param=param)
        prompt_ids = _encode_text(task, prompt, limits) if isinstance(prompt, str) else prompt
        # At once, so that one overlong prompt spares the tokenizing of the rest.
        prompts.append(limits.fit(prompt_ids, max_tokens))
        model.codec.check_token_ids(prompt_ids, param)
    return prompts, Layout()


def encode_prompt(model: Model, task: PromptTask) -> list[int]:
    """It need not fit."""
    limits = PromptLimits(model.card, model.codec, task.names.prompt)
    if isinstance(task.prompt, Chat):
        return _encode_chat(model, task, task.prompt, limits)[0]
    [prompt] = task.prompt
    if isinstance(prompt, str):
        return _encode_text(task, prompt, limits)
    model.codec.check_token_ids(prompt, limits.param)
    return prompt


def _encode_text(task: PromptTask, text: str, limits: PromptLimits) -> list[int]:
    tokenizer = limits.codec.tokenizer
    return tokenizer.encode(limits.readable(text), add_special_tokens=task.add_special_tokens)


def _encode_chat(
    model: Model, task: PromptTask, chat: Chat, limits: PromptLimits
) -> tuple[list[int], Layout]:
    settings, codec, param = model.settings, model.codec, limits.param
    template = choose_template(codec, param, has_tools=bool(chat.tools))
    dialect = choose_dialect(settings.tool_call_parser, template.source)
    calls = offer_calls(chat, dialect.calls, task.names, settings)
    if calls is None:
        template = choose_template(codec, param, has_tools=False)
    messages = list(map(plain_message, chat.messages))
    offered = [
        {"type": "function", "function": {k: v for k, v in tool._asdict().items() if v is not None}}
        for tool in (chat.tools if calls else ())
    ]
    limits.refuse_hopeless(_num_characters(messages, offered), len(messages))
    constraint = task.constraint if calls and not calls.is_required else None
    messages, tools = add_tools(
        messages,
        offered,
        dialect,
        ToolSupport() if settings.tool_call_parser == "generic" else probe_template(template),
        json_format=constraint.grammar if constraint and constraint.is_json else None,
        max_depth=settings.max_json_depth,
    )
    text = render_chat(codec, template, dialect, chat, messages, tools, param)
    prompt_ids = codec.tokenizer.encode_aliased(
        limits.readable(text), add_special_tokens=task.add_special_tokens
    )
    codec.check_token_ids(prompt_ids, param)
    reasoning = choose_reasoning(settings.reasoning_parser, dialect, template.source)
    continued = messages[-1]["content"] if chat.ending == "continued" else None
    return prompt_ids, layout_after(text, continued, reasoning, calls)


def _num_characters(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> int:
    """Of the parts of a chat that every template writes out."""
    calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
    num_in_content = sum(len(message["content"]) for message in messages)
    return num_in_content + len(msgspec.json.encode([calls, tools]))
