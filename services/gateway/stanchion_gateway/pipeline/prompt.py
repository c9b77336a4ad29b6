"""The first stage: a task's prompts as tokens, and what may follow them besides content."""

from stanchion_gateway.dialects.layout import Layout
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.chat_prompt import encode_chat
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.prompt_limits import PromptLimits
from stanchion_gateway.pipeline.tasks import Chat, GenerationTask, PromptTask


def fit_prompts(
    model: Model, task: GenerationTask, max_tokens: int
) -> tuple[list[list[int]], Layout, int | None]:
    """Each leaves room for an answer. Last is a chat's `SequenceSpec.next_turn_start`."""
    param, prompts = task.names.prompt, []
    limits = PromptLimits(model, param, task.truncate_prompt_tokens)
    if isinstance(task.prompt, Chat):
        prompt_ids, layout, num_transient = encode_chat(task, task.prompt, limits)
        prompt_ids = limits.fit(prompt_ids, max_tokens)
        num_kept = None if num_transient is None else max(len(prompt_ids) - num_transient, 0)
        return [prompt_ids], layout, num_kept
    for prompt in task.prompt:
        if not prompt:
            raise bad_field(param, "is empty; give at least one token")
        prompt_ids = _encode_text(task, prompt, limits) if isinstance(prompt, str) else prompt
        # At once, so that one overlong prompt spares the tokenizing of the rest.
        prompts.append(limits.fit(prompt_ids, max_tokens))
        model.codec.check_token_ids(prompt_ids, param)
    return prompts, Layout(), None


def encode_prompt(model: Model, task: PromptTask) -> list[int]:
    """It need not fit."""
    limits = PromptLimits(model, task.names.prompt)
    if isinstance(task.prompt, Chat):
        return encode_chat(task, task.prompt, limits).token_ids
    [prompt] = task.prompt
    if isinstance(prompt, str):
        return _encode_text(task, prompt, limits)
    model.codec.check_token_ids(prompt, limits.param)
    return prompt


def _encode_text(task: PromptTask, text: str, limits: PromptLimits) -> list[int]:
    tokenizer = limits.model.codec.tokenizer
    return tokenizer.encode(limits.readable(text), add_special_tokens=task.add_special_tokens)
