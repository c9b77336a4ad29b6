"""Decides which of a task's images the model is shown, and tells it of the others."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.tasks import (
    IMAGE_MARK,
    Chat,
    GenerationTask,
    LoadedImage,
    PromptTask,
)

Task = TypeVar("Task", bound=PromptTask)


def shown_images(model: Model, task: PromptTask) -> list[int]:
    """Their indices. Beyond the model's limit, the oldest that are not needed make way."""
    traits, images = model.card.images, task.images
    needed = [index for index, image in enumerate(images) if image.is_needed]
    if traits is None:
        if not needed:
            return []
        reason = model.card.why_no_images.rstrip(".") or "it reads only text, so send text parts"
        complaint = f"is an image, but the model {model.name} takes none: {reason}"
        raise bad_field(images[needed[0]].param, complaint, code="unsupported_parameter")
    if (room := traits.max_per_prompt - len(needed)) < 0:
        complaint = (
            f"is one image too many: the prompt has {len(needed)}, and the worker's "
            f"--limit-mm-per-prompt allows {traits.max_per_prompt}"
        )
        raise bad_field(images[needed[room]].param, complaint, code="limit_exceeded")
    if traits.is_two_way and isinstance(task, GenerationTask):
        _refuse_prompt_logprobs(model, task)
    others = [index for index, image in enumerate(images) if not image.is_needed]
    # Many at a time, since each that goes costs all that is cached after it.
    num_over, stride = max(len(others) - room, 0), max(traits.max_per_prompt // 2, 1)
    return sorted(needed + others[num_over + -num_over % stride :])


def attach_images(model: Model, task: Task, loaded: Mapping[int, LoadedImage]) -> Task:
    """For each image that is not among these the model reads a note, so that it does not guess."""
    if not isinstance(chat := task.prompt, Chat) or len(loaded) == len(task.images):
        return replace(task, loaded_images=loaded)
    if traits := model.card.images:
        told = "only the latest images are shown"
        reason = f"the oldest, since --limit-mm-per-prompt allows {traits.max_per_prompt}"
    else:
        told, reason = "you can read only text", "since the model reads only text"

    wanted = set(shown_images(model, task))

    def note(mark: re.Match[str]) -> str:
        if (index := int(mark[1])) in loaded:
            return mark[0]
        cause = "its file cannot be read" if index in wanted else told
        return f"[Content of type {task.images[index].kind} was left out, because {cause}.]"

    kinds = {image.kind: None for index, image in enumerate(task.images) if index not in wanted}
    messages = [replace(each, content=IMAGE_MARK.sub(note, each.content)) for each in chat.messages]
    return replace(
        task,
        prompt=chat._replace(messages=messages),
        loaded_images=loaded,
        ignored=[*task.ignored, *(f"content of type {kind!r}, {reason}." for kind in kinds)],
    )


def _refuse_prompt_logprobs(model: Model, task: GenerationTask) -> None:
    if task.prompt_logprobs is not None or (task.scores_prompt and task.logprobs is not None):
        param = task.names.logprobs if task.prompt_logprobs is None else "prompt_logprobs"
        complaint = (
            f"cannot be given for a prompt with images, since in {model.name} an image's tokens "
            "see those that follow them; leave it out"
        )
        raise bad_field(param, complaint, code="unsupported_parameter")
