"""The first stage: a task's prompts as tokens, and what may follow them besides content."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stanchion_gateway.dialects.layout import Layout
from stanchion_gateway.field_errors import bad_field, unsupported_field
from stanchion_gateway.pipeline.chat_prompt import ChatPrompt, encode_chat
from stanchion_gateway.pipeline.image_prompt import (
    PromptImages,
    TokensAndSpans,
    cut_between_images,
    images_in,
)
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.prompt_limits import PromptLimits
from stanchion_gateway.pipeline.tasks import Chat, GenerationTask, Message, Prompt, PromptTask
from stanchion_gateway.pipeline.truncation import drop_old_turns
from stanchion_gateway.text.fill_in import FillIn
from stanchion_shared.errors import RequestError
from stanchion_shared.wire.images import ImageSpan


class Prompts(NamedTuple):
    token_ids: list[list[int]]
    layout: Layout = Layout()
    next_turn_start: int | None = None  # of a chat, as in `SequenceSpec`
    ignored: tuple[str, ...] = ()
    images: tuple[ImageSpan, ...] = ()  # of the only prompt


def fit_prompts(model: Model, task: GenerationTask, max_tokens: int) -> Prompts:
    """Each leaves room for an answer."""
    param, prompts = task.names.prompt, []
    limits = PromptLimits(model, param, task.truncate_prompt_tokens)
    if isinstance(task.prompt, Chat):
        if task.drops_old_turns:
            encoded = _encode_latest_turns(task, task.prompt, limits, max_tokens)
        else:
            encoded = encode_chat(task, task.prompt, limits)
        return _fit_one(encoded, limits, max_tokens)
    if task.loaded_images:
        token_ids, spans = _encode_with_images(task, task.prompt, limits)
        return _fit_one(ChatPrompt(token_ids, Layout(), images=spans), limits, max_tokens)
    if task.suffix:
        before, after = _around_prefix(task, replace(limits, param="suffix", truncate_to=None))
        return Prompts([_filled(each, before, after, limits, max_tokens) for each in task.prompt])
    for prompt in task.prompt:
        if not prompt:
            raise bad_field(param, "is empty; give at least one token")
        prompt_ids = _encode_text(task, prompt, limits) if isinstance(prompt, str) else prompt
        # At once, so that one overlong prompt spares the tokenizing of the rest.
        prompts.append(limits.fit(prompt_ids, max_tokens))
        model.codec.check_token_ids(prompt_ids, param)
    return Prompts(prompts)


def _fit_one(encoded: ChatPrompt, limits: PromptLimits, max_tokens: int) -> Prompts:
    num_fitting = len(limits.fit(encoded.token_ids, max_tokens))
    prompt_ids, spans = cut_between_images(encoded.token_ids, encoded.images, num_fitting)
    if not prompt_ids:
        raise bad_field("truncate_prompt_tokens", "keeps only a part of an image; raise it")
    ignored, num_transient = encoded.ignored, encoded.num_transient
    if num_cut := len(encoded.images) - len(spans):
        ignored += (f"{num_cut} of the first images, which truncate_prompt_tokens cut.",)
    num_kept = None if num_transient is None else max(len(prompt_ids) - num_transient, 0)
    return Prompts([prompt_ids], encoded.layout, num_kept, ignored, spans)


def _encode_with_images(
    task: PromptTask, prompts: list[Prompt], limits: PromptLimits
) -> TokensAndSpans:
    if len(prompts) != 1 or (isinstance(task, GenerationTask) and task.suffix):
        raise bad_field(limits.param, "has images, and so must be one prompt without a suffix")
    in_order = [task.loaded_images[index] for index in range(len(task.images))]
    images, codec = PromptImages(limits.model, in_order, limits.param), limits.model.codec
    if isinstance(prompt := prompts[0], list):
        codec.check_token_ids(prompt, limits.param)
        return images.expand_ids(prompt)
    text = codec.tokenizer.controls.alias(prompt)
    images.require_placeholders(images.count_in(text))
    return images.encode(limits.readable(text), task.add_special_tokens)


def _encode_latest_turns(
    task: GenerationTask, chat: Chat, limits: PromptLimits, max_tokens: int
) -> ChatPrompt:
    def fitted(messages: Sequence[Message]) -> ChatPrompt | None:
        try:
            encoded = encode_chat(task, chat._replace(messages=messages), limits)
        except RequestError as error:
            if error.problem.code == "context_length_exceeded":
                return None
            raise
        return encoded if limits.leaves_room(len(encoded.token_ids), max_tokens) else None

    if whole := fitted(chat.messages):
        return whole
    kept = drop_old_turns(
        chat.messages,
        fits=lambda messages: fitted(messages) is not None,
        count_tokens=lambda text: len(limits.model.codec.encode_inner(text, keeps_text=True)),
        stride=limits.model.card.max_sequence_tokens // 4,
        count_image_tokens=lambda text: sum(
            image.layout.num_rows for image in images_in(text, task.loaded_images)
        ),
    )
    encoded = encode_chat(task, chat._replace(messages=kept), limits)
    if num_dropped := len(chat.messages) - len(kept):
        note = f"{num_dropped} of the oldest messages, which did not fit the context."
        return encoded._replace(ignored=(note, *encoded.ignored))
    return encoded


def encode_prompt(model: Model, task: PromptTask) -> list[int]:
    """It need not fit."""
    limits = PromptLimits(model, task.names.prompt)
    if isinstance(task.prompt, Chat):
        return encode_chat(task, task.prompt, limits).token_ids
    if task.loaded_images:
        return _encode_with_images(task, task.prompt, limits)[0]
    [prompt] = task.prompt
    if isinstance(prompt, str):
        return _encode_text(task, prompt, limits)
    model.codec.check_token_ids(prompt, limits.param)
    return prompt


def require_fill_in(model: Model) -> FillIn:
    if (fill_in := model.codec.tokenizer.fill_in) is None:
        raise unsupported_field(
            "suffix",
            f"the tokenizer of {model.card.model} has no fill-in-the-middle tokens, so leave it "
            "out or serve a code model that has them",
        )
    return fill_in


def _around_prefix(task: GenerationTask, limits: PromptLimits) -> tuple[list[int], list[int]]:
    fill_in, codec = require_fill_in(limits.model), limits.model.codec
    suffix_ids = codec.encode_inner(limits.readable(task.suffix), keeps_text=True)
    before, after = fill_in.around_prefix(suffix_ids)
    if task.add_special_tokens:
        before = codec.tokenizer.frame[0] + before
    codec.check_token_ids(limits.fit(before + after, 1), limits.param)
    return before, after


def _filled(
    prefix: Prompt, before: list[int], after: list[int], limits: PromptLimits, max_tokens: int
) -> list[int]:
    """Only the prefix is cut. Code may hold any text, so none of it becomes a control token."""
    codec = limits.model.codec
    if isinstance(prefix, str):
        prefix = codec.tokenizer.encode_aliased(limits.readable(prefix), add_special_tokens=False)
    codec.check_token_ids(prefix, limits.param)
    whole = before + prefix + after
    num_cut = len(whole) - len(limits.fit(whole, max_tokens))
    if num_cut > len(prefix):
        complaint = f"takes {len(before + after)} tokens, more than truncate_prompt_tokens keeps"
        raise bad_field("suffix", complaint)
    return before + prefix[num_cut:] + after


def _encode_text(task: PromptTask, text: str, limits: PromptLimits) -> list[int]:
    tokenizer = limits.model.codec.tokenizer
    return tokenizer.encode(limits.readable(text), add_special_tokens=task.add_special_tokens)
